import os
import subprocess

import pytest

from cosched.workflow.placeholders import fill

NAMES = ["a  b*", "$(touch x) `touch x`; 'q\" \\ {input}"]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("printf '%s\\n' {input}", NAMES),
        ("printf '%s\\n' \"<{input[1]}>\" '{input[0]}'", [f"<{NAMES[1]}>", NAMES[0]]),
        ('printf \'%s\\n\' "$(printf %s {input[0]})" "it\'s {input[0]}"', [NAMES[0], "it's a  b*"]),
        ("# it's a comment\nprintf '%s\\n' \\' {input[0]}", ["'", NAMES[0]]),
        ("input=v; printf '%s\\n' ${input} '{ print }'", ["v", "{ print }"]),
        (("printf", "%s\\n", "{input}", "--to={input[1]}"), [*NAMES, f"--to={NAMES[1]}"]),
    ],
)
def test_a_files_name_arrives_as_it_is(command, words, tmp_path):
    argv, variables = fill(command, {"input": NAMES, "output": []})
    printed = subprocess.check_output(argv, env=os.environ | variables, cwd=tmp_path, text=True)
    assert printed.splitlines() == words
    assert not list(tmp_path.iterdir())
