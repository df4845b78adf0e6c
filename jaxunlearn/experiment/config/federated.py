from jaxunlearn.experiment.config.models.federated import Federated as Federated
