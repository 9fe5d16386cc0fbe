from dataclasses import replace

import pytest
import timm
import torch
import transformers
from avalanche.benchmarks.scenarios.deprecated.generators import dataset_benchmark
from avalanche.benchmarks.utils import _make_taskaware_classification_dataset
from scenes import benchmark_of
from torch.nn.functional import interpolate

from adahat_avalanche import Benchmark, joint_accuracy, run
from adahat_avalanche._internal.experiments.backbones import on_backbone

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
TEXTS = [["pay bill", "bill", "my card", "card"], ["a flight to a city", "flight", "a hotel", "hotel"]]
IMAGES = torch.rand(4, 1, 12, 12, generator=torch.Generator().manual_seed(0))


def requests(*_):
    labels = [0, 0, 1, 1]
    tasks = [
        _make_taskaware_classification_dataset(
            [*zip(texts, labels, strict=True)], targets=labels, task_labels=task
        )
        for task, texts in enumerate(TEXTS)
    ]
    return dataset_benchmark(tasks, tasks)


def pictures(*_):
    return benchmark_of([((IMAGES - 0.2) / 0.1, torch.arange(4) % 2)])


REQUESTS = Benchmark("requests", requests, "none", {"tasks": 2})
PICTURES = Benchmark("pictures", pictures, "test_vit.r160_in1k", {"tasks": 1}, normalisation=([0.2], [0.1]))


@pytest.fixture
def bert(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted({*" ".join(TEXTS[0] + TEXTS[1]).split()})]
    transformers.BertTokenizer({word: place for place, word in enumerate(words)}).save_pretrained(tmp_path)
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **SMALL)).save_pretrained(tmp_path)
    return str(tmp_path)


@pytest.fixture
def timm_offline(monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **options: create(name, **options))


def test_a_text_gets_the_mean_of_its_own_tokens_whatever_the_padding(bert):
    tasks, network = on_backbone(bert, requests(), None, None)
    ids = torch.stack([x for x, _, _ in tasks.test_stream[1].dataset])
    tokenizer, model = (
        kind.from_pretrained(bert) for kind in (transformers.AutoTokenizer, transformers.AutoModel)
    )
    expected = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state.mean(1) for text in TEXTS[1]]
    torch.testing.assert_close(network().eval().encoder(ids), torch.cat(expected))


@pytest.mark.parametrize("method", ["fecam", "lora", "rationed-hat"])
def test_methods_learn_text_without_task_labels(bert, method):
    result = run(replace(REQUESTS, network=bert), method, scenario="class", epochs=25, lr=0.02)
    assert result.settings["network"] == bert
    assert result.accuracy[0] == [1]
    assert min(result.accuracy[1]) >= 0.75


def test_a_batch_may_mix_tasks_whose_texts_differ_in_length(bert):
    assert len(joint_accuracy(*on_backbone(bert, requests(), None, None))) == 2


def test_a_timm_network_gets_its_own_normalisation_at_the_chosen_size(timm_offline):
    tasks, network = on_backbone("timm/test_vit.r160_in1k", pictures(), PICTURES.normalisation, 32)
    encoder = network().eval().encoder
    resized = interpolate(IMAGES, 32, mode="bicubic", antialias=True).expand(-1, 3, -1, -1)
    given = torch.stack([x for x, _, _ in tasks.test_stream[0].dataset])
    torch.testing.assert_close(encoder(given), encoder.net((resized - 0.5) / 0.5))
    assert run(PICTURES, "ncm", image_size=32).settings["image_size"] == 32


def test_a_hugging_face_image_model_gets_its_processors_input(tmp_path):
    model = transformers.ViTModel(transformers.ViTConfig(image_size=12, patch_size=4, **SMALL)).eval()
    model.save_pretrained(tmp_path)
    processor = {"size": {"height": 12, "width": 12}, "image_mean": [0.1, 0.2, 0.3], "image_std": [0.5] * 3}
    transformers.ViTImageProcessor(**processor).save_pretrained(tmp_path)
    _, network = on_backbone(str(tmp_path), pictures(), PICTURES.normalisation, None)
    expected = model((IMAGES - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / 0.5).last_hidden_state[:, 0]
    torch.testing.assert_close(network().eval().encoder((IMAGES - 0.2) / 0.1), expected)
    assert run(PICTURES, "ncm", network=str(tmp_path), image_size=16).finished


def test_a_network_that_does_not_fit_the_benchmark_is_explained(bert, tmp_path, timm_offline):
    (tmp_path / "empty").mkdir()
    for benchmark, settings, message in [
        (PICTURES, {"network": bert}, "is of images, which .* does not read"),
        (REQUESTS, {"network": "test_vit"}, "is of text, which test_vit does not read"),
        (REQUESTS, {"network": bert, "image_size": 32}, "Leave image_size out"),
        (PICTURES, {"network": str(tmp_path / "empty")}, "Could not load the network"),
        (PICTURES, {"network": "test_vit.typo"}, "Could not load the network"),
        (replace(PICTURES, normalisation=None), {}, "do not run from 0 to 1"),
        (replace(PICTURES, scenario=lambda *_: benchmark_of()), {}, "examples are neither"),
        ("permuted-digits", {"image_size": 32}, "is for a pretrained network"),
        ("permuted-digits", {"data": tmp_path}, "takes no folder"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(benchmark, "ncm", **settings)
