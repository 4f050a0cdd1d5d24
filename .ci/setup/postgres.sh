# The tests start their own server from these programs, on loopback.
compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null || apt_install postgresql
[ -x /usr/sbin/pgbouncer ] || apt_install pgbouncer
