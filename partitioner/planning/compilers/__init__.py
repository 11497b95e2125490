"""Ask each device's compiler which nodes it supports, and validate every plan against it."""
