# Sourced by the other scripts: moves to the project's root and makes sure that a server exists.
cd "$(dirname "$0")/.."

has() { command -v "$1" >/dev/null 2>&1; }
has_server() { has redis-server || has valkey-server; }
as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

# The arguments are the package's names in brew, apt, dnf, pacman, apk and zypper.
install_package() {
    if has brew; then brew install "$1"
    elif has apt-get; then
        as_root apt-get update -qq &&
            as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$2"
    elif has dnf; then as_root dnf install -y "$3"
    elif has pacman; then as_root pacman -S --needed --noconfirm "$4"
    elif has apk; then as_root apk add "$5"
    elif has zypper; then as_root zypper --non-interactive install "$6"
    else false
    fi
}

install_server() {
    install_package redis redis-server valkey valkey redis redis ||
        { has dnf && as_root dnf install -y redis; }
}

if [ -z "${REDISLOCK_SERVER:-}" ] && ! has_server; then
    echo "Neither redis-server nor valkey-server is installed; installing one." >&2
    if ! { install_server >&2 && has_server; }; then
        echo "That failed. Install one, or set REDISLOCK_SERVER to its path." >&2
        exit 1
    fi
fi

# Redis 7.4 or later, or Valkey 9 or later.
has_field_ttl() {
    "$1" --version 2>/dev/null |
        grep -Eq '^(Redis server v=(7\.[4-9]|[89]\.|[1-9][0-9])|Valkey server v=(9\.|[1-9][0-9]))'
}

# Exports REDISLOCK_FIELD_TTL_SERVER, and installs Valkey under target/ if no server qualifies.
prepare_field_ttl_server() {
    installed="$PWD/target/valkey/bin/valkey-server"
    for candidate in "${REDISLOCK_FIELD_TTL_SERVER:-}" "${REDISLOCK_SERVER:-}" \
        valkey-server redis-server "$installed"; do
        if has_field_ttl "$candidate"; then
            export REDISLOCK_FIELD_TTL_SERVER="$candidate"
            return
        fi
    done
    echo "No installed server has field TTLs; installing Valkey from conda-forge." >&2
    if ! { has micromamba &&
        micromamba create -q -y -p "$PWD/target/valkey" -c conda-forge 'valkey-server>=9' >&2 &&
        has_field_ttl "$installed"; }; then
        echo "That failed. Install micromamba, or set REDISLOCK_FIELD_TTL_SERVER to the path of" \
            "Redis 7.4 or Valkey 9 or later." >&2
        exit 1
    fi
    export REDISLOCK_FIELD_TTL_SERVER="$installed"
}

install_pip() { install_package python python3-pip python3-pip python-pip py3-pip python3-pip; }

# Installs redis-py under target/, where the tests of `interop` look for it.
prepare_redis_py() {
    PYTHONPATH=target/python python3 -c 'import redis' 2>/dev/null && return
    echo "redis-py is not installed; installing it under target/python." >&2
    if ! { { python3 -m pip --version >/dev/null 2>&1 || install_pip >&2; } &&
        python3 -m pip install -q --target target/python redis >&2; }; then
        echo "That failed. Install Python 3 and its package redis." >&2
        exit 1
    fi
}

install_postgres() {
    install_package postgresql postgresql postgresql-server postgresql postgresql postgresql-server
}

# Debian and Homebrew keep the server's programs outside PATH.
find_postgres() {
    for directory in /usr/lib/postgresql/*/bin /opt/homebrew/opt/postgresql*/bin \
        /usr/local/opt/postgresql*/bin; do
        if [ -x "$directory/initdb" ] && ! has initdb; then PATH="$PATH:$directory"; fi
    done
    has initdb && has postgres
}

# Puts PostgreSQL's initdb and postgres on PATH, and installs them if they are missing.
prepare_postgres() {
    find_postgres && return
    echo "PostgreSQL is not installed; installing it." >&2
    if ! { install_postgres >&2 && find_postgres; }; then
        echo "That failed. Install PostgreSQL, and put initdb and postgres on PATH." >&2
        exit 1
    fi
}
