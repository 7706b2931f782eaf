# Sourced by the scripts in this directory, which set $root to the checkout.

# ensure_venv DIRECTORY GROUP: ensure that the virtual environment contains this checkout and requirements/GROUP.txt.
# If it is up to date, this runs only one cmp.
ensure_venv() {
    if [ -x "$root/$1/bin/python" ] && cmp -s "$root/requirements/$2.txt" "$root/$1/$2.installed" &&
        IFS= read -r checkout_path <"$root/$1/checkout" && [ "$checkout_path" = "$root" ]; then
        return
    fi
    for python in python3 python3.15 python; do
        if "$python" -I -c 'import sys; sys.exit(sys.version_info < (3, 15))' </dev/null >/dev/null 2>&1; then
            # The caller's stdin and stdout belong to the command that follows.
            "$python" -I "$root/scripts/make_venv.py" "$1" "$2" </dev/null >&2 || exit 2
            return
        fi
    done
    echo "farm needs Python 3.15 or later. Install one and put it on PATH as python3." >&2
    exit 2
}
