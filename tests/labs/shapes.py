"""Random habits, with one fault or none, for the loops of `nft.py` and `sequence.py`."""

import random

# A fault, the options that it needs, and its finding.
NFT_FAULTS = [
    ("no sync", {"engine": True, "same_prompts": True}, "old-policy: stale"),
    ("no sync", {"engine": True, "old": None}, "old-policy: stale"),
    ("no sync", {"engine": "merged"}, "old-policy: stale"),
    ("moves after sync", {"engine": True}, "old-policy: stale"),
    ("no adapter", {"engine": True}, "old-policy: stale"),
    ("alpha", {"engine": True}, "old-policy: other"),
    ("old pass trained", {"old": "swap"}, "old-policy: other"),
    ("old pass off", {}, "old-policy: other"),
    ("old samples", {}, "old-policy: old samples"),
    ("partly frozen", {}, "frozen-old-policy"),
    ("other prompts", {}, "input-value"),
    ("two swapped", {"guidance": 3.0}, "input-value"),
    ("prompt cast", {}, "input-cast"),
    ("prompt cut", {"guidance": 3.0}, "padding"),
    ("negative", {"guidance": 3.0}, "nft-samples: negative"),
    ("unfinished", {}, "nft-samples: unfinished"),
    ("first latent", {}, "nft-samples: unfinished"),
    ("vae scale", {}, "nft-samples: scaled"),
    ("weak noise", {}, "nft-samples: scaled"),
    ("foreign", {}, "nft-samples: foreign"),
    ("foreign", {"solver": "ddim", "seed": 3, "tokens": 64}, "nft-samples: foreign"),
    ("transposed", {}, "nft-samples: foreign"),
    ("copies", {}, "nft-samples: copies"),
    ("no source", {"source": True}, "nft-samples: shape"),
    ("other source", {"source": True}, "nft-samples: source"),
    ("units", {}, "nft-timestep: units"),
    ("rollout's units", {}, "nft-timestep: units"),
    ("dtype", {"engine": True}, "nft-timestep: dtype"),
    ("rollout's dtype", {}, "nft-timestep: dtype"),
    ("rounded", {}, "nft-timestep: rounded"),
    ("reversed", {"solver": "ddim"}, "nft-timestep: level"),
    ("reversed", {}, "nft-timestep: level"),
    ("shifted", {"drawn_levels": True}, "nft-timestep: level"),
    ("same noise", {}, "nft-noise"),
]


def nft(seed):
    """The loop's options, and the rule of its fault if it has one."""
    chance = random.Random(seed)
    pick = chance.choice
    options = {
        "seed": seed % 10,
        "old": pick(["adapter", "adapter", "model", "swap"]),
        "engine": chance.random() < 0.4,
        "solver": pick(["euler", "euler", "sde", "multistep", "ddim"]),
        "guidance": pick([1.0, 3.0]),
        "decay": pick([0.5, 0.5, 0.9, 0.0]),
        "updates": pick([1, 2]),
        "levels": pick([(0, 1, 2, 3), (1, 3), (2,)]),
        "tokens": pick([32, 64]),
    }
    habits = ("reference", "drawn_levels", "same_prompts", "shared_noise", "ahead", "evaluate", "source", "half")
    options |= {name: chance.random() < 0.25 for name in habits}
    if chance.random() < 0.5:
        return options | {"lora": options["old"] == "adapter" or chance.random() < 0.5}, ""
    fault, needs, finding = pick(
        [*NFT_FAULTS, ("sends trained", {}, "old-policy"), ("frozen", {}, "frozen-old-policy")]
    )
    return options | {"fault": fault, "decay": 0.5} | needs, finding.partition(":")[0]


def nft_limit(options, result):
    """Why the dump of this loop cannot prove its fault, if there is a reason."""
    fault, solver, drawn = options.get("fault"), options["solver"], options["drawn_levels"]
    reasons = {
        "too few latents of a model that is no flow show anything": (solver, result.verdict) == ("ddim", "inconclusive")
        and fault in ("foreign", "transposed"),
        "a trainer may draw its own timesteps, in any precision": drawn and fault == "rounded",
        "one sample at several drawn timesteps is also how the best sample alone is trained": drawn
        and fault == "copies",
        "the timestep of a model that is no flow states no share of noise": solver == "ddim"
        and (fault in ("shifted", "weak noise", "vae scale") or (fault == "reversed" and len(options["levels"]) == 1)),
        "the sampler's last step is known only if it is Euler's": solver != "euler"
        and (fault in ("unfinished", "copies") or (fault, solver) == ("negative", "ddim")),
        "an evaluation on the trained prompts looks like a rollout that runs beside the training": options["evaluate"]
        and fault == "old samples",
        "a group may share its noise": options["shared_noise"] and fault == "same noise",
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def sequence(seed):
    chance = random.Random(seed)
    options = {name: chance.random() < 0.4 for name in ("engine", "gather_outside", "evaluate")}
    options |= {"rounds": chance.choice([1, 2, 3]), "replicas": chance.choice([1, 2]), "lags_from": chance.randrange(3)}
    fault, rule = chance.choice([(None, ""), (None, ""), ("group", "gradient"), ("second rank", "unknown kernel")])
    return options | {"fault": fault}, rule
