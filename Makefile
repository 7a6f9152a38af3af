PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
BIN := .venv/bin
INSTALLER := $(BIN)/pip

.PHONY: install demo test lint gpu

install: .venv/installed

# TensorRT if there is an NVIDIA GPU. Otherwise TensorRT-RTX, which builds without one.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALLER) install --quiet -e ".[dev,geo,heif,video,gpu-decode,cluster,openvino,tensorboard,$$(nvidia-smi -L >/dev/null 2>&1 && echo tensorrt || echo rtx)]"
	touch $@

demo: install
	$(BIN)/python -m psgcnet.demo

test: install
	$(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder --durations 15

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu: install
	$(BIN)/python bench/gpu.py
	cp gpu-results/gpu.json docs/results/gpu.json
	$(BIN)/python bench/gpu_report.py
