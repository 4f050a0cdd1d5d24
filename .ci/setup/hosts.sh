# Separate hosts are network namespaces, with a firewall on the switch between them.
{ command -v nft && command -v ip; } >/dev/null || apt_install nftables iproute2
# A mount that caches attributes, as NFS does.
command -v bindfs >/dev/null || apt_install bindfs
