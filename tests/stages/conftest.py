from mock_hub import hub  # noqa: F401

from staging import builds, converted, copy_of, edit, hub_models  # noqa: F401
