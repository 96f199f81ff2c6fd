"""Speed against peers. Each `bench_*` module yields comparisons; `make bench` runs them."""
