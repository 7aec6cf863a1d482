# Every target sets up what it needs. That takes Python 3.10+ and make; tests also need Java 17+.
PYTHON ?= python3
SPARK35_PYTHON ?= $(PYTHON)
BIN := .venv/bin
REQUIREMENTS := pyproject.toml hatch_build.py sparkkm/requirements.py
DEPENDENCIES := tests/platforms/dependencies
PLATFORMS := $(patsubst $(DEPENDENCIES)/%,.platforms/%.ready,$(wildcard $(DEPENDENCIES)/*))
DATA ?= $(error set DATA to the directory that holds labelled/, optima/, limits/ and tables/)
# These slow NumPy's BLAS down where they are set for the sake of older builds.
BENCH := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks

.PHONY: demo test test-long test-connect test-cluster test-stores test-platforms test-spark35 test-airflow downloads environments lint format dist bench bench-quick bench-clusters bench-quality lock clean

demo: .venv/compiled
	$(BIN)/sparkkm fit --config conf/penguins.toml
	@echo "Now open out/penguins/report.html"

test: .venv/compiled
	$(BIN)/pytest -q -n 2 --dist loadfile

test-long: .venv/compiled
	$(BIN)/pytest -q -m long

test-connect: .venv/compiled
	$(BIN)/pytest -q --connect -m portable

test-cluster: .venv/compiled
	$(BIN)/pytest -q -m cluster

# This also needs PostgreSQL and its JDBC driver (Debian: postgresql, libpostgresql-jdbc-java).
test-stores: .venv/compiled
	$(BIN)/pytest -q -m stores

# This also needs Maven and micromamba. Each file in tests/platforms/dependencies is installed first.
test-platforms: .venv/compiled $(PLATFORMS)
	$(BIN)/pytest -q -n 2 --dist loadfile -m platforms tests/platforms

test-spark35: .venv35/ready
	.venv35/bin/pytest -q -m portable --ignore tests/platforms

# Airflow has its own environment, and calls the sparkkm command of .venv. This needs Python 3.11+.
test-airflow: .venv/compiled .venv-airflow/ready
	SPARKKM_COMMAND=$(abspath $(BIN)/sparkkm) .venv-airflow/bin/pytest -q --confcutdir tests/airflow tests/airflow

# What the slower tests install without using .venv, so that it can be fetched while that is set up.
downloads: $(filter-out %.txt.ready,$(PLATFORMS)) .venv35/ready .venv-airflow/ready

environments: downloads $(PLATFORMS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/ready
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

dist: .venv/compiled
	$(BIN)/python -m build --wheel
	SPARKKM_WITHOUT_PYSPARK=1 $(BIN)/python -m build --wheel --outdir dist/without-pyspark
	$(BIN)/python -m sparkkm.etl.submit dist/sparkkm.zip

# SUITES picks among those that `python -m benchmarks --help` lists.
bench: .venv/bench-ready .venv/compiled
	$(BENCH) $(or $(SUITES),whole-jobs fits)

bench-quick: .venv/bench-ready .venv/compiled
	$(BENCH) --quick $(or $(SUITES),whole-jobs fits)

# This also needs Maven, for the YARN node.
bench-clusters: .venv/bench-ready .venv/compiled .platforms/hadoop.xml.ready .platforms/packed.txt.ready
	$(BENCH) $(or $(SUITES),clusters)

bench-quality: .venv/bench-ready .venv/compiled
	$(BENCH) --data $(DATA) quality

# The newest versions that pyproject.toml allows, for every supported Python.
lock: .venv/ready
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.10 --no-header --no-annotate --extra dev pyproject.toml -o constraints.txt
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.11 --no-header --no-annotate tests/airflow/requirements.in -o tests/airflow/requirements.txt

clean:
	rm -rf .venv .venv35 .venv-airflow .platforms dist out sparkkm/core/kernels/_prepared

.venv/ready: $(REQUIREMENTS) constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

# This returns at once unless the source of a kernel has changed.
.venv/compiled: .venv/ready $(shell find sparkkm/core -name '*.py')
	$(BIN)/sparkkm compile
	$(BIN)/python -m compileall -q sparkkm
	touch $@

.venv/bench-ready: .venv/ready
	$(BIN)/pip install --quiet -c constraints.txt -e '.[bench]'
	# Apart, since it needs an older protobuf than Spark Connect does.
	$(BIN)/pip install --quiet --upgrade --no-warn-conflicts --target .venv/constrained k-means-constrained
	touch $@

# A Maven project's dependencies, as jars in .platforms/NAME.
.platforms/%.xml.ready: $(DEPENDENCIES)/%.xml
	rm -rf .platforms/$*
	mvn --batch-mode --quiet --file $< dependency:copy-dependencies -DincludeScope=runtime -DoutputDirectory=$(CURDIR)/.platforms/$*
	touch $@

# A conda environment in .platforms/NAME.
.platforms/%.yml.ready: $(DEPENDENCIES)/%.yml
	rm -rf .platforms/$*
	micromamba create --yes --quiet --prefix $(CURDIR)/.platforms/$* --file $<
	touch $@

# A virtual environment in .platforms/NAME. It has only the listed packages and their dependencies.
.platforms/%.txt.ready: $(DEPENDENCIES)/%.txt | .venv/ready
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .platforms/$*
	$(BIN)/uv pip install --quiet --compile-bytecode --python .platforms/$*/bin/python --requirement $<
	touch $@

# Spark 3.5 needs NumPy 1, which pyarrow refuses from version 26 on.
.venv35/ready: $(REQUIREMENTS)
	$(SPARK35_PYTHON) -m venv .venv35
	.venv35/bin/pip install --quiet 'pyspark[connect]==3.5.*' 'pyarrow<26' setuptools -e '.[test]'
	.venv35/bin/python -m compileall -q sparkkm
	touch $@

# uv installs Airflow's many dependencies much faster than pip does.
.venv-airflow/ready: tests/airflow/requirements.txt
	$(PYTHON) -m venv --clear .venv-airflow
	.venv-airflow/bin/pip install --quiet uv
	.venv-airflow/bin/uv pip install --quiet --python .venv-airflow/bin/python --requirement $<
	touch $@
