PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
OLDEST := $(shell grep -oE '(transformers|trl)>=[0-9.]+' pyproject.toml | sed 's/>=/==/')
OLDEST_TESTS := tests/test_registration.py tests/modeling/test_drop_in.py tests/trainers/test_configs.py \
	tests/trainers/test_grpo.py tests/trainers/test_old_checkpoints.py tests/tokenization/test_tokenization.py \
	tests/trainers/test_preference.py \
	-k "auto_classes or own_adapter or smoothed or configs or equal_trls or reference_is or own_reference or old_checkpoints or _bos"

# Compiled once, since the tests start many processes, and PYTHONDONTWRITEBYTECODE may be set.
SOURCES := configuration hub_upload modeling src tokenization trainers tests/support

.PHONY: demo test test-oldest test-bnb test-deepspeed lint bench test-gpu bench-gpu gpu

demo: $(VENV)/base.installed
	$(BIN)/mla-moe demo $(ARGS)

test: lint
	$(BIN)/python -m compileall -q $(SOURCES)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(ARGS)

# A short set, on the oldest releases that pyproject.toml accepts.
test-oldest: $(VENV)/oldest/installed
	OMP_NUM_THREADS=1 PYTHONPATH=$(abspath $(<D)) $(BIN)/pytest $(OLDEST_TESTS) $(ARGS)

# bitsandbytes has a folder of its own, since PEFT would import it in every other test.
test-bnb: $(VENV)/bnb/installed
	OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 PYTHONPATH=$(abspath $(<D)) $(BIN)/pytest tests/modeling/quantization/test_bnb.py $(ARGS)

# So has DeepSpeed, which transformers and accelerate would import.
test-deepspeed: $(VENV)/deepspeed/installed
	OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 PYTHONPATH=$(abspath $(<D)) $(BIN)/pytest tests/trainers/test_launches.py -k zero $(ARGS)

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/base.installed
	$(BIN)/python benchmarks/decode.py $(ARGS)

test-gpu: gpu
	$(BIN)/python benchmarks/gpu_checks.py --tests-only $(ARGS)

bench-gpu: gpu
	$(BIN)/python benchmarks/gpu_checks.py $(ARGS)

# Fails with the reason, where the tests would otherwise pass in Triton's interpreter.
gpu: $(VENV)/dev.installed
	$(BIN)/python -c "import mla_moe; mla_moe.use_backend('cuda').__enter__()"

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/base.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/dev.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $@

$(VENV)/oldest/installed: $(VENV)/dev.installed
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --target $(@D) $(OLDEST)
	touch $@

$(VENV)/bnb/installed: $(VENV)/dev.installed
	rm -rf $(@D)
	$(INSTALL) --no-deps --no-compile --target $(@D) bitsandbytes
	touch $@

$(VENV)/deepspeed/installed: $(VENV)/dev.installed
	rm -rf $(@D)
	DS_BUILD_OPS=0 $(INSTALL) --no-deps --no-compile --target $(@D) deepspeed einops hjson msgpack py-cpuinfo
	touch $@
