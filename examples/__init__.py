"""Programs that use Ranvier. Each runs on its own, and the tests import them."""
