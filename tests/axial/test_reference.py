"""Parity with the reference implementation's outputs, on the default path."""

import math
import re

import numpy as np
import pytest
from keras import ops

from kzoo.core.noise import Noise
from kzoo.core.state import snapshot_values
from kzoo.models import AxialTransformer, AxialTransformerConfig
from kzoo.training.config import Optimizer
from tests.parity import Case, list_cases

ATTRIBUTE_NAMES = {
    "layernorm_attn": "attention_norm",
    "attn/proj_out": "attention_out",
    "layernorm_mlp": "mlp_norm",
    "mlp/proj_in": "mlp_in",
    "mlp/proj_out": "mlp_out",
    "exterior_input_conv": "conv",
    "final_ln": "norm",
    "final_dense": "head",
    "pos_embs_h": "rows",
    "pos_embs_w": "columns",
    "embs": "values",
    "attn/q": "query",
    "attn/k": "key",
    "attn/v": "value",
}


def find_variable(model, name):
    """Returns the variable for the reference implementation's weight `name`."""
    layer = model.decoder if name.startswith("transformer2d/") else model.encoder
    name = name.removeprefix("transformer2d/")
    if name in ATTRIBUTE_NAMES:
        return getattr(layer, ATTRIBUTE_NAMES[name])
    if block := re.match(r"(exterior|outer|inner)_(row|col)_(\d+)/", name):
        stack, axis, number = block.groups()
        index = int(number) if stack == "inner" else 2 * int(number) + (axis == "col")
        layer, name = (
            getattr(layer, stack.replace("exterior", "blocks"))[index],
            name[block.end() :],
        )
    sublayer, letter = name.rsplit("/", 1)
    return getattr(layer, ATTRIBUTE_NAMES[sublayer]).weights[letter == "b"]


def build_model(case):
    options = case.config
    config = AxialTransformerConfig(
        image_size=(options["img_height"], options["img_width"]),
        image_channels=options["img_channels"],
        num_values=options["num_embs"],
        width=options["emb_dim"],
        num_heads=options["num_heads"],
        hidden_factor=options["hdim_factor"],
        channel_mode=options["channel_mode"],
        encoder_blocks=options["num_exterior_layers"],
        outer_blocks=options["num_outer_layers"],
        inner_blocks=options["num_inner_layers"],
        dropout=options["dropout"],
    )
    model = InstrumentedTransformer(config, seed=0, ema_decay=options.get("optim", {}).get("ema"))
    weights = case.weights()
    assert len(weights) == len(model.trainable_variables)
    for name, value in weights.items():
        find_variable(model, name).assign(value)
    if model.average is not None:
        model.average.set_weights(snapshot_values(model.average.sources()))
    return model


class InstrumentedTransformer(AxialTransformer):
    def compute_outputs(self, images, channel, condition):
        outputs = {"logits": self.compute_logits(images, condition)}
        outputs["bits"] = self._compute_bits_map(images, condition)
        if not self.config.stacked:
            outputs["context"] = self.compute_context(images, channel, condition)
        return outputs

    def compute_step_gradients(self, images, channel, condition):
        return self.gradients_in_pieces(self._make_loss, [images, channel, condition])


@pytest.mark.reference
@pytest.mark.parametrize("path", list_cases("axial"))
def test_matches_reference_implementation(path, monkeypatch):
    case = Case(path)
    inputs, stride, model = case.inputs, case.config["output_stride"], build_model(case)
    images, condition = inputs["images"], inputs.get("cond")
    channel = ops.array(inputs.get("channel", np.zeros(len(images))), "int32")
    tensors = (
        ops.array(images, "int32"),
        channel,
        None if condition is None else ops.array(condition),
    )
    # The keys of a batch's noise are replaced by the channels that the case sampled.
    monkeypatch.setattr(Noise, "integers", lambda self, name, count: self.keys)

    outputs = {
        k: ops.convert_to_numpy(x)
        for k, x in model.compiled_method("compute_outputs")(*tensors).items()
    }
    bits = outputs.pop("bits")
    actual = {name: x[..., ::stride] for name, x in outputs.items()}
    actual |= {"nll": bits * math.log(2), "bits_per_channel": bits.mean((1, 2))}
    actual["bits_per_dim"] = bits.mean((1, 2, 3))

    def index_by_name(prefix, variables, values):
        by_id = {id(v): ops.convert_to_numpy(x) for v, x in zip(variables, values, strict=True)}
        return {
            f"{prefix}/{name}": by_id[id(find_variable(model, name))] for name in case.weights()
        }

    if case.has_outputs("loss", "grad"):
        gradients, logs = model.compiled_method("compute_step_gradients")(*tensors)
        by_name = index_by_name("grad", model.trainable_variables, gradients)
        norm = np.sqrt(sum(np.sum(np.square(g, dtype="float64")) for g in by_name.values()))
        actual |= by_name | {"loss": logs["loss"], "grad_norm": np.array(norm)}

    if case.has_outputs("samples"):
        options = {"temperature": case.config["temperature"], "gumbel": inputs["gumbel"]}
        actual["samples"] = model.sample(len(inputs["gumbel"]), condition=condition, **options)
        np.testing.assert_array_equal(actual["samples"], case.outputs["samples"])

    if case.has_outputs("fit/"):
        logs = fit_model(model, case, monkeypatch)
        names = {
            "loss": "loss",
            "grad_norm": "gradient_norm",
            "lr": "learning_rate",
            "param_rms": "weight_rms",
        }
        actual |= {f"fit/{output}": np.array(logs[log]) for output, log in names.items()}
        final = index_by_name("fit/delta", model.trainable_variables, model.trainable_variables)
        final |= index_by_name("fit/ema_delta", model.average.sources(), model.average.weights)
        initial = case.weights()
        actual |= {name: x - initial[name.split("/", 2)[2]] for name, x in final.items()}

    case.check(actual)


def fit_model(model, case, monkeypatch):
    options, batches = case.config["optim"], case.inputs["fit_images"]
    optimizer = Optimizer(
        learning_rate=options["max_lr"],
        beta_1=options["adam_beta1"],
        beta_2=options["adam_beta2"],
        epsilon=1e-8,
        warmup_steps=options["warmup"],
        clip_norm=options["grad_clip_norm"],
    )
    model.compile(optimizer.build(len(batches)))

    def get_noise(self, batch_size):
        channels = ops.array(case.inputs["fit_channel"], "int32")
        return Noise(ops.take(channels, self.steps_done.value, axis=0))

    monkeypatch.setattr(InstrumentedTransformer, "noise", get_noise)
    steps = ((batch,) for batch in batches)
    return model.fit(
        steps, epochs=len(batches), steps_per_epoch=1, shuffle=False, verbose=0
    ).history
