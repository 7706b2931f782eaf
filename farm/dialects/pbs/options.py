"""The options of PBS's qsub. Dialect detection imports them without the rest of the translator."""

from farm.dialects.syntax import Syntax

SYNTAX = Syntax(
    "getopt",
    "-N= -o= -e= -j= -d= -w= -S= -v= -V -t= -J= -W= -h -a= -l= -q= -p= -r= -n -z -C= --dry-run --version "
    "-m= -M=",
    ignored="-A= -P= -k= -R= -c= -f",
    rejected={
        "-I -X -x": "use `farm run` to watch a job",
        "-u=": "tasks run as the user who started the node",
        "-F=": "put the arguments after the script",
        "-L=": "ask for CPUs and memory with -l",
    },
)
