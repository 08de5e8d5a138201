TARGET_DIR := $(or $(CARGO_TARGET_DIR),target)

SEEDS ?= 30
SCHEDULES ?= 10000
FUZZ_SECONDS ?= 180
# Our own crates alone, so that the others are not built twice.
OPTIMIZED := $(foreach crate,shardsplit $(addprefix shardsplit-,split storage wal),--config profile.dev.package.$(crate).opt-level=2)

CLANG_TIDY ?= clang-tidy-22
# Those that `librocksdb-sys` bundles, which `storage/build.rs` compiles against.
ROCKSDB_HEADERS = $(shell cargo metadata --locked --format-version 1 | grep -o '[^"]*/librocksdb-sys-[^"/]*/Cargo.toml' | xargs dirname)/rocksdb/include

PREFIX ?= $(HOME)/.local
SHARDSPLIT := $(TARGET_DIR)/release/shardsplit
SPLITBENCH := $(TARGET_DIR)/release/splitbench

.PHONY: demo cluster build install bench build-tests test interop soak fuzz lint setup

## Splits a temporary store under live writes.
demo: build
	$(SHARDSPLIT) demo

## Starts three nodes, splits under load, kills a leader, and verifies.
cluster: build
	scripts/cluster.sh $(SHARDSPLIT)

## Leaves shardsplit and splitbench in target/release.
build: setup
	cargo build --locked --release --features bench

## Puts the command and its completions under PREFIX.
install: build
	install -D $(SHARDSPLIT) "$(DESTDIR)$(PREFIX)/bin/shardsplit"
	for pair in bash:bash-completion/completions/shardsplit zsh:zsh/site-functions/_shardsplit \
	    fish:fish/vendor_completions.d/shardsplit.fish; do \
	  file="$(DESTDIR)$(PREFIX)/share/$${pair#*:}"; \
	  mkdir -p "$${file%/*}" && $(SHARDSPLIT) completions $${pair%:*} >"$$file" || exit; \
	done

## The tables of docs/benchmarks.md that need no other server. FLAGS go to every scenario.
bench: build
	$(SPLITBENCH) split --records 10000000 $(FLAGS)
	$(SPLITBENCH) split --value-bytes 1024 $(FLAGS)
	$(SPLITBENCH) live $(FLAGS)
	$(SPLITBENCH) ops $(FLAGS)
	$(SPLITBENCH) gain --records 3000000 $(FLAGS)
	$(SPLITBENCH) policy --records 2100000 --value-bytes 1024 $(FLAGS)

build-tests: setup
	cargo test --locked --workspace --all-features --no-run

test: setup
	cargo test --locked --workspace --all-features

## Oxia's Go client against the command, alone and as three nodes. Needs Go 1.27.
interop: build-tests
	cd tests/interop && SHARDSPLIT=$(abspath $(TARGET_DIR))/debug/shardsplit go test -count=1 ./...

## The seeded tests, each with SEEDS seeds, from FIRST_SEED on, and so many simulated SCHEDULES.
soak: setup
	SEEDS=$(SEEDS) SCHEDULES=$(SCHEDULES) cargo test $(OPTIMIZED) --locked --workspace \
	  --all-features --lib --test scenarios -- $(or $(ONLY),faults:: model metamorphic linearizable _rounds no_schedule)

## Needs cargo-fuzz. It replaces the flags that find a prebuilt RocksDB, hence the library path.
fuzz: setup
	for target in catalog cursor log_record stored_key; do \
	  LD_LIBRARY_PATH="$$(sed -n "s/^ROCKSDB_LIB_DIR = '\(.*\)'/\1/p" .cargo/config.toml)" TMPDIR=/dev/shm \
	    cargo fuzz run --dev --sanitizer none $$target -- -max_total_time=$(FUZZ_SECONDS) || exit; \
	done

lint: setup
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	cargo clippy --locked --no-default-features -- -D warnings
	cargo clippy --locked --no-default-features --features async -- -D warnings
	RUSTDOCFLAGS='-D warnings' cargo doc --locked --workspace --all-features --no-deps --lib
	$(CLANG_TIDY) --quiet storage/src/*.cc -- -std=c++23 -fno-rtti -DNDEBUG -isystem "$(ROCKSDB_HEADERS)"
	shellcheck scripts/*.sh .ci/run
	cd tests/interop && test -z "$$(gofmt -l .)" && go vet ./...

setup:
	@scripts/setup.sh
