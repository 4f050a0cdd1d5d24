# Separate hosts are network namespaces, with a firewall on the switch between them.
{ command -v nft && command -v ip; } >/dev/null || apt_install nftables iproute2
