"""How should several training domains be combined?"""

import math

from fsslab.studies.draft import Draft
from fsslab.studies.finding import Finding
from fsslab.studies.flatfsl.study import ClassificationStudy
from fsslab.training import train_urt

_LEVEL = -1, math.inf
"""A paper's "competitive": no more than a point behind."""


def fusions(study: ClassificationStudy) -> Finding:
    draft = Draft(study, "Is fine-tuning enough to fuse domains?", "Table 2", [2])
    adapted = {"no fusion": "none", "distillation": "distill", "LoRA": "lora", "fine-tuning": "finetune"}
    scores = {name: study.score("tsa", fusion, "erm") for name, fusion in adapted.items()}
    rows = draft.add("accuracy", {"late fusion": study.score("sur", "none", "erm")} | scores)
    tuned = rows["fine-tuning"]
    for name in ("fine-tuning", "LoRA"):
        draft.claim(f"On seen domains, {name} beats no fusion.", rows[name], rows["no fusion"], group="mean seen")
    text = "On seen domains, fine-tuning is within a point of distillation, or better."
    draft.claim(text, tuned, rows["distillation"], _LEVEL, group="mean seen")
    for name in ("distillation", "late fusion"):
        draft.claim(f"On unseen domains, fine-tuning beats {name}.", tuned, rows[name], group="mean unseen")
    return draft.finish(study.scale())


def new_baseline(study: ClassificationStudy) -> Finding:
    draft = Draft(study, "Does SAM with fine-tuning beat earlier methods?", "Table 4", [4])

    def urt(seed: int) -> object:
        bank = study.bank("none", "erm", seed)
        attention = train_urt(bank, study.sources, progress=study.progress, seed=seed, **study.settings["urt"])
        return study.method("urt", bank, attention=attention)

    rows = draft.add(
        "accuracy",
        {
            "SUR": study.score("sur", "none", "erm"),
            "URT": study.scores(urt),
            "URL": study.score("pa", "distill", "erm"),
            "TSA": study.score("tsa", "distill", "erm"),
            "SAM + distillation": study.score("tsa", "distill", "sam"),
            "SAM + fine-tuning": study.score("tsa", "finetune", "sam"),
        },
    )
    for name in ("SUR", "URT", "URL", "TSA"):
        draft.claim(f"SAM with fine-tuning beats {name}.", rows["SAM + fine-tuning"], rows[name])
    draft.claim("SAM improves TSA's distilled backbone.", rows["SAM + distillation"], rows["TSA"])
    draft.notes.append("The CNAPS methods adapt their backbones with FiLM layers, which fsslab lacks: published only.")
    return draft.finish(study.scale())
