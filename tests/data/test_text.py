from listrec_jax.data.text import tokenize_text


def test_words_are_found_in_any_script():
    assert tokenize_text("हिन्दी Книга, ＡＢＣ 猫") == ["हिन्दी", "книга", "abc", "猫"]
