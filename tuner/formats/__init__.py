"""Files in and out: exports, imports, audits and bundles."""
