"""Many runs side by side: their episodes, pooled into tables, beside the papers' figures."""
