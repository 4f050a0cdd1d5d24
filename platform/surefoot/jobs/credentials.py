"""Names of files that usually hold credentials. Those are neither uploaded nor published."""

import re

_CREDENTIAL_NAMES = re.compile(
    r"\.env(rc|[._-].*)?|.*\.(env|pem|key|p12|pfx|jks|ppk|tfstate)|id_(rsa|dsa|ecdsa|ed25519)\w*"
    r"|[._]netrc|\.(pypirc|npmrc|pgpass|git-credentials|s3cfg|boto|vault-token|htpasswd)"
    r"|kubeconfig|rclone\.conf|kaggle\.json|(client_secret|service[_-]account).*\.json"
    r"|\.?(credentials|secrets?)(\.(json|ya?ml|toml|ini|txt))?",
    re.IGNORECASE,
)
PLACEHOLDERS = (".example", ".sample", ".template", ".py", ".md")


def has_credentials_name(name: str) -> bool:
    return bool(_CREDENTIAL_NAMES.fullmatch(name)) and not name.endswith(PLACEHOLDERS)
