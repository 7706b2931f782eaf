"""Test with real shells that a parameter value reaches the program unchanged and is never executed."""

import os
import subprocess

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from farm.errors import InputError
from farm.model.job.spec import JobSpec

QUICK_SETTINGS = settings(derandomize=True, database=None, deadline=None, max_examples=60)

SPECIAL_FRAGMENTS = [
    *"'\"\\`$ \t\n*?~#&;|<>(){}[]!%-=\x01\x7f",
    "$(echo ran)",
    "`echo ran`",
    "${HOME}",
    "{v}",
    "{index}",
]
values = st.one_of(
    st.lists(
        st.sampled_from([*SPECIAL_FRAGMENTS, "\nEOF\n", "é", "\udcff", "\udc81", "-n", "a"]), max_size=8
    ).map("".join),
    st.binary(max_size=12).map(lambda data: os.fsdecode(data.replace(b"\0", b""))),
)

PRINT_ARGUMENTS = "printf '%s\\0'"
# Each shell line maps to its expected output, in which @ represents the value.
PORTABLE = {
    f"{PRINT_ARGUMENTS} {{v}}": "@",
    f"{PRINT_ARGUMENTS} a{{v}}b{{v}}": "a@b@",
    f'{PRINT_ARGUMENTS} "a {{v}} b"': "a @ b",
    f"{PRINT_ARGUMENTS} 'a {{v}} b'": "a @ b",
    f"""{PRINT_ARGUMENTS} "it's {{v}}"'"{{v}}"'""": 'it\'s @"@"',
    f"""{PRINT_ARGUMENTS} \\'{{v}}\\"\\\\{{v}}""": "'@\"\\@",
    f'{PRINT_ARGUMENTS} "\\"{{v}}\\\\"{{v}}': '"@\\@',
    f"{PRINT_ARGUMENTS} '\\{{v}}'": "\\@",
    f"{PRINT_ARGUMENTS} a#{{v}} # it's {{v}}": "a#@",
    f'{PRINT_ARGUMENTS} "$(printf %s. {{v}})"': "@.",
    f"""{PRINT_ARGUMENTS} "$(printf %s. "$(printf %s. ')"{{v}}')")" """: ')"@..',
    f'{PRINT_ARGUMENTS} "`printf %s. {{v}}`"': "@.",
    f'{PRINT_ARGUMENTS} "$(case a in a) printf %s. {{v}};; esac){{v}}"': "@.@",
    f'{PRINT_ARGUMENTS} "$( (printf %s. {{v}}) ){{v}}"': "@.@",
    f'x={{v}}; {PRINT_ARGUMENTS} "$x"': "@",
    f'y=1; {PRINT_ARGUMENTS} "$y{{v}}${{y}}{{v}}${{#y}}{{v}}"': "1@1@1@",
    f'{PRINT_ARGUMENTS} "${{unset:-"}}"}}{{v}}"': "}@",
    f"{PRINT_ARGUMENTS} $((1 << 2)){{v}}": "4@",
    f'export X={{v}}; {PRINT_ARGUMENTS} "$X"': "@",
    f'for w in {{v}}; do {PRINT_ARGUMENTS} "$w"; done': "@",
    f'f() {{ {PRINT_ARGUMENTS} "$1"; }}; f {{v}}': "@",
    f"case {{v}} in {{v}}) {PRINT_ARGUMENTS} same;; esac": "same",
    f"[ {{v}} = {{v}} ] && {PRINT_ARGUMENTS} same": "same",
    """sh -c 'printf "%s\\0" "$1"' sh {v}""": "@",
    "cat <<EOF; printf '\\0'\n'{v}' \"{v}\nEOF": "'@' \"@\n",
    "cat <<-A <<B; printf '\\0'\n\t'\n\tA\n$(printf %s. '{v}')\nB": "@.\n",
    f": <<'EOF'\n\" $(\nEOF\n{PRINT_ARGUMENTS} {{v}}": "@",
    f'{PRINT_ARGUMENTS} "$FARM_PARAM_v"': "@",
}
BASH_ONLY = {
    f"{PRINT_ARGUMENTS} $'\\'{{v}}\\t'": "'@\t",
    f"cat <<< {{v}}; {PRINT_ARGUMENTS}": "@\n",
    f"cat <({PRINT_ARGUMENTS} {{v}})": "@",
    f"[[ -n x && {{v}} == {{v}} ]] && {PRINT_ARGUMENTS} same": "same",
    f'a=({{v}} x); {PRINT_ARGUMENTS} "${{a[0]}}"': "@",
    f'f() {{ local x={{v}}; {PRINT_ARGUMENTS} "$x"; }}; f': "@",
}


def run_task(value, cwd=None, **job):
    step = JobSpec.single(grid={"v": [value]}, **job).steps[0]
    task = step.launch.compile_invocation(7, None)(*step.sweep.get_point(0))
    env = {"PATH": os.environ["PATH"], "LC_ALL": "C.UTF-8", **task.env}
    process = subprocess.run(task.argv, env=env, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True)
    return os.fsdecode(process.stdout)


def build_shell_modes(line):
    return {
        "--shell": {"shell": line},
        "bash -c": {"command": ["bash", "-euo", "pipefail", "-c", line]},
        "sh -c": {"command": ["env", "sh", "-ec", line, "name"]},
    }


@pytest.mark.parametrize("mode", build_shell_modes(""))
@QUICK_SETTINGS
@given(value=values)
@example(value="")
@example(value="'; echo ran; '")
def test_value_is_unchanged_in_every_quoting_context(mode, value):
    contexts = PORTABLE if mode == "sh -c" else PORTABLE | BASH_ONLY
    output = run_task(value, **build_shell_modes("\n".join(contexts))[mode]).split("\0")
    assert output == [*(expected.replace("@", value) for expected in contexts.values()), ""]


@QUICK_SETTINGS
@given(value=values)
def test_value_is_unchanged_without_shell(value):
    assert run_task(value, command=["printf", "%s\\0", "{v}", "<{v}>"]) == f"{value}\0<{value}>\0"


def concatenate_parts(parts):
    return st.lists(parts, min_size=1, max_size=3).map("".join)


def nest_word(inner):
    substitution = inner.map(lambda word: f"$(printf %s. {word})")
    double = concatenate_parts(
        st.sampled_from(["{v}", "'", " ", "#", ")", '\\"', "\\\\", "$#"]) | substitution
    )
    return concatenate_parts(inner | double.map('"{}"'.format))


single_quoted = concatenate_parts(st.sampled_from(["{v}", '"', "\\", "$(", "`", " #"])).map("'{}'".format)
words = st.recursive(
    st.sampled_from(["{v}", "a", "\\'", "\\ ", "x#"]) | single_quoted, nest_word, max_leaves=8
)


@settings(QUICK_SETTINGS, max_examples=100)
@given(word=words, value=values, shell=st.sampled_from(["sh", "bash"]))
def test_value_is_literal_in_random_nested_quoting(word, value, shell):
    line = f"{PRINT_ARGUMENTS} {word}"
    reference = subprocess.run(
        [shell, "-c", line.replace("{v}", "@")], capture_output=True, text=True, check=True
    )
    assert run_task(value, command=[shell, "-c", line]) == reference.stdout.replace("@", value)


HAZARDS = [
    "eval echo {v}",
    "command eval 'echo {v}'",
    "if true; then X=1 eval {v}; fi",
    "function f { eval {v}; }; f",
    "case a in a) eval {v};; esac",
    "echo $(eval {v})",
    'eval "$(echo {v})"',
    "trap 'echo {v}' EXIT",
    "echo $(({v} + 1))",
    'echo "$(( $(echo {v}) ))"',
    "echo $[{v}]",
    "(( x = {v} ))",
    "for ((i = {v}; i < 0; i++)); do :; done",
    "let x={v}",
    "[[ {v} -eq 1 ]]",
    "[[ -n a && ( 1 -lt {v} ) ]]",
    "[[ -v {v} ]]",
    "test -v {v}",
    "a[{v}]=1",
    "a=([{v}]=1)",
    "echo ${a[{v}]}",
    "echo ${PATH:{v}}",
    "echo ${x:-{v}}",
    "declare -i x={v}",
    "declare -i x; x={v}",
    "declare {v}=1",
    "read {v}",
    "unset {v}",
    "printf -v {v} x",
    "printf {v} x",
    "RANDOM={v}",
    "n={v}; echo $((n + 1))",
    "n={v}; m=$n; eval $m",
    "n={v}; echo ${!n}",
    "for n in {v}; do let n; done",
    "echo hi >&{v}",
    "sh -c 'echo {v}'",
    'timeout 5 bash -ec "echo {v}"',
    "find . -maxdepth 0 -exec sh -c 'echo {v}' ';'",
    "echo {v} | sh",
    "echo {v} | bash -s x",
    "bash <<EOF\n{v}\nEOF",
    "bash <<< {v}",
    "$SHELL -c 'echo {v}'",
    "ssh calc1 <<EOF\nrun {v}\nEOF",
    "a[ {v} ]=1",
    "IFS=_ read -r name lane <<< {v}; echo $((lane + 1))",
    "while read; do n=$REPLY; ((n)); done <<< {v}",
    "mapfile -t all <<< {v}; eval ${all[0]}",
    "printf -v n %s {v}; echo $((n))",
    "source <(echo {v})",
    ". /dev/stdin <<< {v}",
    "cat <<'EOF'\n{v}\nEOF",
    "echo `echo \\`echo {v}\\``",
    "flock lock -c 'echo {v}'",
    "taskset -c 0 flock lock -c 'echo {v}'",
    "sshpass -f secret ssh calc1 ls {v}",
    "./wrapper su -lc 'echo {v}'",
    "runuser --command='echo {v}' me",
    "srun parallel echo ::: {v}",
    "sg staff 'echo {v}'",
    "env sh -c 'echo {v}' ssh",
    'n={v}; flock lock -c "echo $n"',
    'n={v}; ssh calc1 "echo $n"',
    "n={v}; $n",
    "n={v}; timeout 5 $n",
    "set -- {v}; echo $(($1))",
    'f() { eval "echo $1"; }; f {v}',
    "echo {v} > file; read n < file; echo $((n))",
    "echo {v} | xargs -I@ sh -c 'echo @'",
    "sh -c 'echo $(($1))' sh {v}",
    "export n={v}; bash -c 'echo $((n))'",
    "n={v}; echo ${n@P}",
    "n={v}; echo ${PATH:n}",
    "n={v}; echo ${a[n]}",
    "echo $((FARM_PARAM_v + 1))",
    'eval "echo $FARM_PARAM_v"',
    'eval "$FARM_PARAM_v" more',
    'bash -c "$FARM_PARAM_v"',
    "for name in ${!FARM_PARAM_@}; do let $name; done",
]


@pytest.mark.parametrize("line", HAZARDS)
def test_evaluating_construct_is_rejected(line):
    with pytest.raises(InputError, match=r"\{v\} could be executed as code"):
        JobSpec.single(shell=line, grid={"v": ["1", "a[$(echo ran)]"]})


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"shell": "{v}"}, "never run as code"),
        ({"command": ["bash", "-c", "{v}"]}, "never run as code"),
        ({"command": ["bash", "{v}", "{v}"]}, "option of a shell"),
        ({"command": ["ssh", "calc1", "run", "{v}"]}, "contains ssh"),
        ({"command": ["./wrapper", "-n", "1", "ssh", "calc1", "{v}"]}, "contains ssh"),
        ({"command": ["ionice", "flock", "lock", "-c", "echo {v}"]}, "contains flock"),
        ({"command": ["tcsh", "-c", "echo {v}"]}, "contains tcsh"),
        ({"shell": "{v} {v}"}, "as a command"),
        ({"shell": "echo \\{v}"}, "backslash"),
        ({"shell": "echo '{v}"}, "lacks a closing '"),
        ({"shell": "cat <<{v}\nx"}, "end marker"),
    ],
)
def test_rejection_names_cause(job, message):
    with pytest.raises(InputError, match=message):
        JobSpec.single(grid={"v": ["-c"]}, **job)


@pytest.mark.parametrize(
    ("line", "value", "output"),
    [
        ("echo $(({v} * 2 + {index}))", "21", "43"),
        ("echo $((1-{v}))", "-2", "3"),
        ("[[ {v} -gt 1 ]] && echo more", "2", "more"),
        ("a=(x y z); echo ${a[{v}]}", "2", "z"),
        ("echo {1..{v}}", "3", "1 2 3"),
        ("echo {v}>out; cat out", "2", "2"),
        ("sh -c 'echo {v} {job}'", "1e-4", "1e-4 7"),
        ("cat <<'EOF'\n$x {v}\nEOF", "0.5", "$x 0.5"),
        ("echo a > {v}; echo $(( $(wc -l < {v}) + 1 ))", "s1.fq", "2"),
        ('eval "$(echo x=1)"; echo $x {v}', "in/a.fq", "1 in/a.fq"),
        ("echo a > {v}; n=$(wc -l < {v}); echo $((n + 1))", "my file (1).txt", "2"),
        ("echo $(({index} + 1)) {v} 2>&1", "$(a)=b", "2 $(a)=b"),
        ("t=x; trap 'echo \"$t\"' EXIT; echo {v}", "a; $b", "a; $b\nx"),
        ("flock lock -c 'echo \"$FARM_PARAM_v\"'", "a; $b", "a; $b"),
        ("n=1; nice -n $n echo {v}", "a b", "a b"),
        ("d=/bin; $d/echo {v}", "a b", "a b"),
        ("d=/dev; source $d/null; echo {v}", "a b", "a b"),
        ("IFS=_ read -r name lane <<< {v}; echo $((lane + 1))", "ada_3", "4"),
        ("echo 2 > {v}; read n < {v}; echo $((n + 1))", "a; b", "3"),
        ("{v} {index}", "echo", "1"),
        ("echo ssh {v}; /usr/bin/printf '%s ' parallel {v}; echo", "a; b", "ssh a; b\nparallel a; b "),
        ("bash --version >/dev/null; echo {v}", "a; b", "a; b"),
        ("echo 'a b' | awk '{print $2}'; echo {a,b} ${v:-unset} {} {{v}}", "x", "b\na b unset {} {v}"),
        ('eval "$FARM_PARAM_v"', "echo on purpose", "on purpose"),
    ],
)
def test_safe_constructs_are_accepted(tmp_path, line, value, output):
    assert run_task(value, cwd=tmp_path, shell=line) == output + "\n"


@pytest.mark.parametrize(
    "job",
    [
        {"shell": "echo $((N + 1))", "env": {"N": "{v}"}},
        {"shell": "true", "env": {"BASH_ENV": "{v}"}},
        {"shell": 'eval "echo $PWD"', "cwd": "{v}"},
        {"shell": "bash", "stdin": "{v}"},
        {"command": ["bash", "-c", "echo $(($1))", "bash", "{v}"]},
        {"command": ["bash", "-c", "echo $((FARM_PARAM_v))"]},
    ],
)
@pytest.mark.parametrize("value", ["a[$(echo ran)]", "FARM_PARAM_other"])
def test_indirect_evaluation_is_rejected(job, value):
    with pytest.raises(InputError, match="could be executed as code"):
        JobSpec.single(grid={"v": [value]}, **job)


@pytest.mark.parametrize("line", ["n={v}; eval $n", 'n={v}; sh -c "true; $n"', "eval {v}", "echo {v} | sh"])
def test_program_name_is_rejected_as_evaluated_command(line):
    with pytest.raises(InputError, match="is not a number"):
        JobSpec.single(shell=line, grid={"v": ["./program"]})


def test_unused_parameter_is_not_restricted():
    job = JobSpec.single(shell="eval echo {v}", each=[{"v": "a", "comment": "costs $5; see (b)"}])
    assert len(job.steps[0].sweep) == 1


def test_value_reaches_shell_with_empty_environment():
    assert run_task("a 'b", command=["env", "-i", "/bin/sh", "-c", "printf %s {v}"]) == "a 'b"


def test_shell_line_is_quoted_regardless_of_trailing_arguments():
    assert run_task("a; echo b", command=["env", "sh", "-c", "printf %s {v}", "watch"]) == "a; echo b"
