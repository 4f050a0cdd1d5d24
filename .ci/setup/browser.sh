# The dashboard is tested in Debian's Chromium. `.ci/lint-js` fetches its own linter.
command -v chromium >/dev/null || apt_install chromium
command -v npm >/dev/null || apt_install npm
