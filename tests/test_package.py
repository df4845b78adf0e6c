import importlib
import inspect
import subprocess
import sys

import pytest

import jaxunlearn as ju

LIGHT_IMPORT = """
import os, sys
import jax
from jax._src import xla_bridge

settings, environment = dict(jax.config.values), dict(os.environ)
sockets = []
sys.addaudithook(lambda event, arguments: event.startswith("socket.") and sockets.append(event))

import jaxunlearn as ju

ju.Request.rows([0]).resolve(ju.Dataset([[1.0], [2.0]], [0, 1]))
ju.Model, ju.unlearn, ju.save, ju.audit.loss_attack

heavy = {"flax", "grain", "optax", "orbax", "sklearn", "scipy.sparse", "pandas", "matplotlib"} & set(sys.modules)
assert not heavy, heavy
assert not xla_bridge.backends_are_initialized()
assert not sockets, sockets
assert dict(jax.config.values) == settings
assert dict(os.environ) == environment
"""

# The manual shows these names, so a change to this table should be a deliberate one.
SURFACE = {
    "jaxunlearn": """
        BudgetError Change Context Dataset ForgettingError Guarantee InputError Method Model Outcome Recipe Request
        RequestError Result Retrain SolverError StorageError UnlearningError UnsupportedError Verification audit
        benchmark curvature datasets deep federated influence linear lm load nets objectives pretrained save sisa store
        train training unlearn
    """,
    "jaxunlearn.audit": """
        AttackResult Exposure Record Report anamnesis_index epsilon_bound evaluate evaluate_scores exposure
        forgetting_score invert linear_probe lira logit_confidence loss_attack model_hash per_sample_loss references
        relearn_target relearn_time rmia save_comparison separation shadows
    """,
    "jaxunlearn.curvature": "Solution cg dense_hessian gauss_newton_product hvp influence_step inverse_hessian lissa",
    "jaxunlearn.datasets": "load read_idx read_npz read_parquet",
    "jaxunlearn.deep": """
        Dampening Finetune FirstOrder FisherNoise GradientAscent NegGradPlus PerturbRepair Restart SalUn Scrub
        SecondOrder SvdProjection
    """,
    "jaxunlearn.federated": """
        ClassPruning FederatedModel Pooled Restart Retrain Statistics Update aggregate client_statistics client_update
        partition prune tf_idf train
    """,
    "jaxunlearn.federated.flower": "Client Forgetting Server Training make_keys",
    "jaxunlearn.lm": """
        CeU Dpo JensUn Pdu Rmu SatImp Undial Wga
        Choice Completion Dialogue DpDecoding GradDiff GradientAscent LanguageModel LogitMixing Npo SimNpo SpanEdit
        choice_accuracy completion_accuracy dataset dialogue_f1 extraction_likelihood load log_perplexity
        memorization_accuracy min_k min_k_plus_plus perplexity read_choices read_completions read_dialogues read_texts
        save with_lora zlib_ratio
        answer_loss extraction_strength forget_quality rouge_recall truth_ratio
    """,
    "jaxunlearn.nets": "cifar_resnet cnn convolution lstm mlp resnet18 vgg",
    "jaxunlearn.objectives": """
        ceu distillation dpo grad_diff gradient_ascent jensen_shannon jensun neg_grad_plus npo pdu random_labels rmu
        satimp scrub simnpo undial wga
    """,
    "jaxunlearn.pretrained": "Encoder HeadModel Refit classifier fit load save",
    "jaxunlearn.sisa": "Ensemble Plan Replay commit fit plan",
    "jaxunlearn.store": "Predictions Preview Receipt Store fit",
    "jaxunlearn.training": "CropAndFlip",
    "jaxunlearn.linear": """
        Certify Finetune FirstOrder LinearModel Newton PipelineModel SecondOrder fit from_sklearn gradient_residual
        refresh
    """,
}
# The methods and properties that each public class adds, apart from those of `Method`. Fields are in docs/api.md.
MEMBERS = {
    "SpanEdit": "as_recorded",
    "Context": "key",
    "Dataset": "chunks clients fingerprint ids partial read revoked row_hashes schema subjects weights x y",
    "Model": """
        alternatives check_inputs chunk_outputs chunk_scores claims_guarantee class_labels class_logits default_method
        export from_equinox from_fn from_linen from_nnx guarantee inputs logits packed_loss packer predict
        probabilities replace restore revoked targets to_equinox to_nnx trained_by trained_on verify write_parts
    """,
    "Restart": "without_validation",
    "Recipe": "is_shortened shortened",
    "Request": "additions classes clients combine corrections features resolve rows subjects",
    "Certify": "sigma",
    "LinearModel": "certificate classes coef intercept loss_name to_sklearn",
    "PipelineModel": "classes head to_sklearn",
    "Encoder": "embed export filled network restore width",
    "HeadModel": "classes",
    "Ensemble": "active member own_rows placement replaced_by route shards slices to_sklearn",
    "FederatedModel": "clients pruned",
    "Client": "client_app join",
    "Server": "close run",
    "Dialogue": "prompt",
    "DpDecoding": "epsilon logits",
    "LanguageModel": "decoder dtype generate",
    "LogitMixing": "logits",
    "Exposure": "above_ceiling",
    "Record": "save to_dict",
    "Report": "record save to_dict",
    "Predictions": "write_csv",
    "Receipt": "to_json",
    "Store": "add correct erased forget log predict preview record verify",
}


def test_importing_is_light_and_changes_nothing():
    done = subprocess.run([sys.executable, "-c", LIGHT_IMPORT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("package", SURFACE)
def test_the_public_surface(package):
    module = importlib.import_module(package)
    assert sorted(module.__all__) == sorted(SURFACE[package].split())
    assert all(getattr(module, name).__doc__ for name in module.__all__)


@pytest.mark.parametrize("package", SURFACE)
def test_the_members_of_public_classes(package):
    module = importlib.import_module(package)
    for name in module.__all__:
        if inspect.isclass(kind := getattr(module, name)):
            members = {each for each, value in vars(kind).items() if each[0] != "_" and hasattr(value, "__get__")}
            fields = {*getattr(kind, "__dataclass_fields__", ()), *getattr(kind, "_fields", ())}
            added = members.difference(fields, *map(dir, kind.__bases__), ("needs", "check", "apply", "training"))
            assert added == set(MEMBERS.get(name, "").split()), name


def test_every_error_has_the_one_base():
    assert all(issubclass(getattr(ju, name), ju.UnlearningError) for name in ju.__all__ if name.endswith("Error"))


def test_an_unknown_name_is_an_attribute_error():
    assert not hasattr(ju, "unlern")
