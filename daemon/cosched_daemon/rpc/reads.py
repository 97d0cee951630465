"""Answers read-only calls from committed state."""

import time
from collections.abc import Generator

from msgspec.structs import asdict, replace

from cosched.base import __version__
from cosched.base.errors import CoschedError, DeniedError
from cosched.model.job import Caller
from cosched.net.tickets import Asker
from cosched.protocol import calls
from cosched.protocol.calls import MAX_MESSAGE_BYTES, Reply
from cosched.protocol.views import Pong
from cosched_daemon.plugins.plugin import Host
from cosched_daemon.queries import listings
from cosched_daemon.queries.account_views import accounts_view
from cosched_daemon.queries.job_views import JobViews
from cosched_daemon.queries.node_views import ClusterViewBuilder
from cosched_daemon.queries.paging import EncodedList, Page, Work, time_sliced
from cosched_daemon.queries.privacy import confined_to, node_seen_by
from cosched_daemon.queries.reservation_views import license_views, reservation_views
from cosched_daemon.queries.site_view import site_view

# Release 0.3.0's commands refuse to submit with these options unless the daemon lists them.
_OPTIONS = ("deadline", "objective", "max_slowdown")


def answer(host: Host, call: calls.Query, caller: Caller, asker: Asker) -> Work:
    """Answer a query in steps, yielding between them. The last step sends the reply."""
    value: object
    match call:
        case calls.Ping():
            value = Pong(__version__, caller, calls.PROTOCOL, _OPTIONS)
        case calls.Site():
            value = site_view(host.cluster, host.settings)
        case calls.Accounts():
            if confined_to(host.settings, caller) and call.user not in (None, caller.user.name):
                raise DeniedError("this site shows another user's use only to administrators")
            value = accounts_view(host.cluster, call, host.settings.admins, time.time())
        case calls.Status():
            asker.reply((yield from _status(host, call, caller)))
            return
        case calls.ShowJobs():
            page = Page()
            while not _show_more(host.views(caller, time.time()), call, page):
                yield
            value = page.items
        case _:
            views = host.views(caller, time.time())
            if isinstance(call, calls.FindJobs):
                if (viewer := views.lookup.viewer) and call.user not in (None, viewer.name):
                    asker.reply(Reply.of(([], None)))
                    return
                call = replace(call, user=viewer.name) if viewer else call
                views.cached = host.reason_cache.for_page(call.after)
            value = _about_jobs(views, call)
    asker.reply(Reply.of(value))


def _status(host: Host, call: calls.Status, caller: Caller) -> Generator[None, None, Reply]:
    """Encode each node at once, since all their views would take several times the memory."""
    builder, nodes = ClusterViewBuilder(host.cluster, call.nodes, time.time()), EncodedList()
    viewer = confined_to(host.settings, caller)
    while True:
        for node in builder.next_nodes(host.cluster, host.sessions.by_node, host.sessions.refusals):
            nodes.add(node_seen_by(node, viewer) if viewer else node)
        if builder.done:
            break
        yield
    view = replace(
        builder.view(host.cluster, host.store_fault),
        licenses=license_views(host.cluster),
        reservations=reservation_views(host.cluster, time.time()),
    )
    return Reply.of(asdict(view) | {"nodes": nodes.whole()})


def _show_more(views: JobViews, call: calls.ShowJobs, page: Page) -> bool:
    for job_id in time_sliced(views.lookup.resolved(call.ids[len(page.items) :])):
        if not page.add(views.one(job_id)):
            most = MAX_MESSAGE_BYTES >> 20
            raise CoschedError(f"the answer would be over {most} MiB; ask for fewer jobs at a time")
    return len(page.items) == len(call.ids)


def _about_jobs(views: JobViews, call: calls.Listing | calls.ShowArray | calls.Why) -> object:
    match call:
        case calls.FindBriefs():
            return listings.found_briefs(views, call)
        case calls.FindJobs():
            return listings.found_jobs(views, call)
        case calls.ListTasks():
            return listings.tasks(views, call)
        case calls.FindTaskBriefs():
            return listings.task_briefs(views, call)
        case calls.ShowArray():
            return views.array_sets(call.job)
        case calls.Why():
            return views.why(*views.lookup.resolved([call.id]))
