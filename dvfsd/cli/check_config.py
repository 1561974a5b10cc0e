"""`dvfsd check-config`."""

import yaml

from dvfsd.base import paths
from dvfsd.base.text import printable
from dvfsd.cli.common import ConfigOption, JsonOption, print_json
from dvfsd.config.load import as_document, config_file, config_hash, load_config
from dvfsd.config.profiles import load_profiles
from dvfsd.config.records import SlowdownOf
from dvfsd.config.schema import Config


def check_config(config: ConfigOption = None, json: JsonOption = False) -> None:
    """Validate the configuration and the profiles, and print the effective configuration."""
    file, settings = config_file(config), load_config(config)
    own = load_profiles(settings).own
    document, digest = as_document(settings), config_hash(settings)
    notes = _overridden_run_time(settings)
    if json:
        profiles = [each.path for each in own]
        print_json({"file": file, "hash": digest, "config": document, "profiles": profiles, "notes": notes})
        return
    verdict = f"{file} is valid" if file else f"{paths.CONFIG_FILE} is absent, so the defaults apply"
    print(printable(f"# {verdict}. Hash: {digest}."))
    for source in own:
        unused = "" if source.file.match else " (it has no `match`, so only a `profile` key can choose it)"
        print(printable(f"# Profile {source.path} is valid{unused}."))
    for note in notes:
        print(f"# {note}")
    print(yaml.safe_dump(document, sort_keys=False), end="")


def _overridden_run_time(config: Config) -> list[str]:
    """A note for each place where `latency_sensitive` overrides `slowdown_of: run_time`.

    Whether two entries of `gpus` match the same GPU depends on the cards, so only `status` can show that.
    """
    run_time, top = SlowdownOf.RUN_TIME, "the top level"
    at_top = [top] if config.slowdown_of is run_time else []
    measures = {f"jobs.rules[{number}]": rule.slowdown_of for number, rule in enumerate(config.jobs.rules)}
    measures |= {f"schedules[{number}]": each.slowdown_of for number, each in enumerate(config.schedules)}
    on_any_gpu = [place for place, measure in measures.items() if measure is run_time]
    # For each place that sets latency_sensitive, the places that ask for run time on its GPUs.
    overridden = {top: at_top + on_any_gpu} if config.latency_sensitive else {}
    for number, entry in enumerate(config.gpus):
        place = f"gpus[{number}]"
        own = [place] if entry.slowdown_of is run_time else []
        if entry.latency_sensitive:
            overridden[place] = (own if entry.slowdown_of else at_top) + on_any_gpu
        elif entry.latency_sensitive is None and config.latency_sensitive:
            overridden[top] += own
    return [
        f"`latency_sensitive` ({place}) overrides `slowdown_of: run_time` ({', '.join(asking)}), "
        "so its GPUs keep a budget of busy time."
        for place, asking in overridden.items()
        if asking
    ]
