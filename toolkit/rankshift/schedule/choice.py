"""The policy that a config asks for."""

from rankshift.config.job import RanksConfig
from rankshift.schedule.elastic import Elastic
from rankshift.schedule.policies import Colocated, Policy, Scripted, Static


def make_policy(config: RanksConfig) -> Policy:
    match config:
        case RanksConfig(policy="static", trainers=int(trainers)):
            return Static(trainers)
        case RanksConfig(policy="scripted", script=list(script)):
            return Scripted(script)
        case RanksConfig(policy="colocated"):
            return Colocated()
    return Elastic()
