from kernwright.runtime.identity import IdentityCache


class Thing:
    pass


def test_an_entry_goes_with_the_first_of_its_objects():
    cache, one, other = IdentityCache(), Thing(), Thing()
    cache.keep("both", 1, [one, None, other])
    cache.keep("other", 2, [other])
    assert cache["both"][0] == 1
    del one
    assert list(cache) == ["other"]


def test_objects_that_live_on_do_not_fill_it_without_end():
    cache, thing = IdentityCache(), Thing()
    for key in range(10_000):
        cache.keep(key, key, [thing])
    assert 9_999 in cache
    assert len(cache) < 5_000
