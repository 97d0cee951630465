"""Every node of a job learns of all the others, from a launch that does not grow with the job."""

import random
import zlib

import msgspec
import pytest
from msgspec.structs import replace

from cosched.base.errors import BadInputError
from cosched.model.attempt import AllocatedResources, AttemptId, ComponentShare, Inventory
from cosched.model.request import ChunkGroup, Request
from cosched.model.spec import JobId, JobSpec
from cosched.protocol import link, roster
from support.model import ADA

SHARE = AllocatedResources(node="", ranks=4, threads_per_rank=2, cores=(*range(8),), memory_mib=9)


def order_for(own, packed):
    return link.LaunchOrder(
        session="",
        attempt=AttemptId(JobId(1), 1),
        owner=ADA.user,
        spec=JobSpec(name="wide"),
        payload=msgspec.Raw(b"\xc0"),
        shares=(own,),
        addresses=(own.node,),
        grace_s=1,
        roster=packed,
    )


def outline(share):
    sizes = share.ranks, share.threads_per_rank, len(share.cores), len(share.gpu_milli)
    return share.node, sizes, share.components


def launches(bench, nodes):
    """The orders for a job on this many nodes, by node."""
    job = bench.add(request=Request(groups=(ChunkGroup(count=nodes, cores=8, own_node=True),)))
    task = bench.cluster.jobs[job.job].live[job]
    for share in task.shares[1:]:
        bench.hear(share.node, link.News(Inventory(live=((task.attempt, "running"),))))
    orders = {node: each for node, each in bench.wire.sent if isinstance(each, link.LaunchOrder)}
    assert len(orders) == nodes
    bench.sent(object)
    return orders


def test_ten_times_the_nodes_take_ten_times_the_bytes(bench):
    for number in range(1, 111):
        bench.connect(f"n{number}", address=f"10.0.0.{number}", reads_rosters=True)
    few, many = (len(msgspec.msgpack.encode(launches(bench, nodes))) for nodes in (10, 100))
    assert many <= 11 * few


@pytest.mark.parametrize("pattern", ["n{0}", "node{0:05}.hpc", "r{1}c{2}n{3}"])
def test_a_roster_of_thousands_of_nodes_is_small(pattern):
    names = [pattern.format(n, n // 64, n // 8 % 8, n % 8) for n in range(4000)]
    addresses = [f"10.1.{n // 250}.{n % 250 + 1}" for n in range(4000)]
    assert len(roster.pack([replace(SHARE, node=n) for n in names], addresses, [()] * 4000)) < 400


def test_an_agent_that_reads_no_roster_gets_the_same_list_whole(bench):
    bench.connect("n2", address="other", reads_rosters=True)
    orders = launches(bench, 2)
    old, new = orders["n1"], roster.unpacked(orders["n2"])
    assert (old.roster, len(orders["n2"].shares)) == (b"", 1)
    assert list(map(outline, old.shares)) == list(map(outline, new.shares))
    assert (old.addresses, old.gpu_indices) == (new.addresses, new.gpu_indices)
    assert old.shares[1] == new.shares[1]


@pytest.mark.parametrize("seed", range(20))
def test_any_names_and_counts_come_back_in_their_order(seed):
    rng = random.Random(seed)

    def name():
        return "".join(rng.choices(["n", "-", ".", "0", "00", "7", "19", "9" * 20], k=4))

    def share(node):
        cores = tuple(rng.sample(range(64), rng.randint(1, 3)))
        part = ComponentShare(number=1, ranks=1, threads_per_rank=1, cores=(0,), gpus=())
        gpus = dict.fromkeys(rng.sample("abc", rng.randint(0, 2)), 1000)
        components = (part,) * rng.randint(0, 1)
        return replace(SHARE, node=node, cores=cores, gpu_milli=gpus, components=components)

    shares = [share(node) for node in dict.fromkeys(name() for _ in range(40))]
    addresses = tuple(rng.choice((each.node, name())) for each in shares)
    indices = tuple(tuple(rng.sample(range(8), len(each.gpu_milli))) for each in shares)
    whole = roster.unpacked(order_for(shares[3], roster.pack(shares, addresses, indices)))
    assert list(map(outline, whole.shares)) == list(map(outline, shares))
    assert (whole.addresses, whole.gpu_indices, whole.shares[3]) == (addresses, indices, shares[3])


@pytest.mark.parametrize(
    "packed",
    [
        b"noise",
        zlib.compress(b"noise"),
        zlib.compress(msgspec.msgpack.encode(([], [0]))),
        roster.pack([replace(SHARE, ranks=10**8)], ["n"], [()]),
    ],
)
def test_a_damaged_roster_is_refused(packed):
    with pytest.raises(BadInputError, match="list of the job's nodes is damaged"):
        roster.unpacked(order_for(replace(SHARE, node="n1"), packed))


def test_a_launch_that_lists_the_gpus_of_too_few_or_too_many_nodes_is_not_read():
    order = msgspec.to_builtins(order_for(SHARE, b""), builtin_types=[bytes, msgspec.Raw])
    two = order | {"shares": order["shares"] * 2, "addresses": ["a", "b"]}
    for count in 1, 3:
        data = msgspec.msgpack.encode(two | {"gpu_indices": [[0]] * count})
        with pytest.raises(msgspec.ValidationError, match="GPUs' positions"):
            msgspec.msgpack.decode(data, type=link.LaunchOrder)
