"""Tells the core of the families, without importing any before it is used."""

from jaxunlearn.core.families import FAMILIES, Family, Routing


def _networks() -> Family:
    from jaxunlearn.core.models.model import Model
    from jaxunlearn.deep.default import default_method
    from jaxunlearn.deep.influence import influence

    return Family(Model, default_method, influence)


def _classifiers() -> Family:
    from jaxunlearn.pretrained.tuned.model import Classifier

    return _networks()._replace(model=Classifier)


def _linear() -> Family:
    from jaxunlearn.linear import LinearModel, Newton
    from jaxunlearn.linear.influence import influence
    from jaxunlearn.linear.verification import verify

    return Family(LinearModel, lambda model, change: Newton(), influence, verify)


def _pipelines() -> Family:
    from jaxunlearn.linear import Newton, PipelineModel
    from jaxunlearn.linear.pipelines.verification import verify

    return Family(PipelineModel, lambda model, change: Newton(), verify=verify)


def _pretrained() -> Family:
    from jaxunlearn.pretrained import HeadModel, Refit
    from jaxunlearn.pretrained.heads.verification import verify

    return Family(HeadModel, lambda model, change: Refit(), verify=verify)


def _sisa() -> Family:
    from jaxunlearn.sisa import Ensemble, Replay
    from jaxunlearn.sisa.proof import verify

    return Family(Ensemble, lambda model, change: Replay(), verify=verify)


def _estimators() -> Family:
    from jaxunlearn.sisa.estimators.ensemble import ShardedEstimator
    from jaxunlearn.sisa.estimators.proof import verify

    return _sisa()._replace(model=ShardedEstimator, verify=verify)


def _federated() -> Family:
    from jaxunlearn.federated import FederatedModel
    from jaxunlearn.federated.methods.restart import default_method
    from jaxunlearn.federated.verification import verify

    return Family(FederatedModel, lambda model, change: default_method(change.classes if change else ()), verify=verify)


def _language_models() -> Family:
    from jaxunlearn.lm import LanguageModel, SpanEdit
    from jaxunlearn.lm.ensemble.model import Routed, profile
    from jaxunlearn.lm.recovery.trials import Recovery

    routing = Routing(profile, Routed.of)
    return Family(LanguageModel, lambda model, change: SpanEdit(), routing=routing, recovery=Recovery)


FAMILIES.update(
    model=_networks, linear=_linear, pretrained=_pretrained, sisa=_sisa, federated=_federated, lm=_language_models
)
FAMILIES.update(classifier=_classifiers, pipeline=_pipelines, estimators=_estimators)
