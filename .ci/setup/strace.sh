command -v strace >/dev/null || apt_install strace  # shows that embedded Ray calls no other host
