"""`dvfsd check-config`."""

import yaml

from dvfsd import paths
from dvfsd.cli.common import ConfigOption, JsonOption, print_json
from dvfsd.config.load import as_document, config_file, config_hash, load_config
from dvfsd.config.profiles import load_profiles
from dvfsd.text import printable


def check_config(config: ConfigOption = None, json: JsonOption = False) -> None:
    """Validate the configuration and the profiles, and print the effective configuration."""
    file, settings = config_file(config), load_config(config)
    own = load_profiles(settings).own
    document, digest = as_document(settings), config_hash(settings)
    if json:
        print_json(
            {"file": file, "hash": digest, "config": document, "profiles": [each.path for each in own]}
        )
        return
    verdict = f"{file} is valid" if file else f"{paths.CONFIG_FILE} is absent, so the defaults apply"
    print(printable(f"# {verdict}. Hash: {digest}."))
    for source in own:
        unused = "" if source.file.match else " (it has no `match`, so only a `profile` key can choose it)"
        print(printable(f"# Profile {source.path} is valid{unused}."))
    print(yaml.safe_dump(document, sort_keys=False), end="")
