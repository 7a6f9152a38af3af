"""Removes most of the overhead of Triton's interpreter, without changing what it computes."""

from dataclasses import replace


def remove_interpreter_overhead():
    from triton.runtime import interpreter

    # Each integer operation is repeated in 64 bits, for an assertion that only debug mode runs.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # Each call of a device function patches triton.language again; once per module suffices.
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_modules = set()

    def patch_language_once(function):
        if function.__module__ not in patched_modules:
            patched_modules.add(function.__module__)
            return patch_language(function)

    def reset_cache_and_launch(*arguments, **options):
        patched_modules.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang = patch_language_once
    interpreter.GridExecutor.__call__ = reset_cache_and_launch
