# Completes `uv run launch.py`, `uv run pinfold` and `pinfold`, in bash and zsh.

# Takes the line up to the cursor, and prints what may stand there. Fails if the line is not ours.
_pinfold_words() {
    local program start
    case " $1" in
    " uv run"*" launch.py "*) program=launch.py start="uv run --quiet --no-sync" ;;
    " uv run"*" pinfold "*) program=pinfold start="uv run --quiet --no-sync" ;;
    " pinfold "*) program=pinfold start= ;;
    *) return 1 ;;
    esac
    local line="$program ${1#*"$program "}"
    # With --help, a harness that is too old to complete starts nothing.
    _ARGCOMPLETE=1 _ARGCOMPLETE_IFS=$'\n' _ARGCOMPLETE_COMP_WORDBREAKS=$COMP_WORDBREAKS \
        COMP_LINE=$line COMP_POINT=${#line} \
        sh -c "$start $program --help" 8>&1 9>/dev/null >/dev/null 2>&1 </dev/null
    return 0
}

if [[ -n ${ZSH_VERSION-} ]]; then
    _pinfold_complete() {
        local found
        if found=$(_pinfold_words "${words[1,CURRENT-1]} $PREFIX"); then
            compadd -Q -S '' -- ${(M)${(f)found}:#*[=/]}
            compadd -Q -- ${${(f)found}:#*[=/]}
        elif (($+functions[_uv])); then
            _uv
        else
            _files
        fi
    }
    compdef _pinfold_complete uv pinfold
else
    _pinfold_complete() {
        local found IFS=$' \t\n'
        if found=$(_pinfold_words "${COMP_LINE:0:COMP_POINT}"); then
            IFS=$'\n' read -r -d '' -a COMPREPLY <<<"$found"
            [[ ${COMPREPLY-} != *[=/] ]] || compopt -o nospace 2>/dev/null
        elif declare -F _uv >/dev/null; then
            _uv "$@"
        fi
    }
    complete -o default -F _pinfold_complete uv pinfold
fi
