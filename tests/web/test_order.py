import asyncio
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from inspector.web.order import Order


def begun(arriving):
    """Each event is its number and that of the one before."""
    order, numbers = Order(), []

    async def handle(number, after):
        await order.wait_for(after)
        numbers.append(number)
        order.note_begun(number)

    async def handle_all():
        await asyncio.gather(*(handle(*each) for each in arriving))

    with ThreadPoolExecutor(1) as pool:  # After a browser test, Playwright's loop runs in this thread.
        pool.submit(asyncio.run, handle_all()).result()
    return numbers


@pytest.mark.parametrize("seed", range(5))
def test_events_begin_in_the_order_in_which_they_were_made(seed):
    chance = random.Random(seed)
    numbers = sorted(chance.sample(range(1, 10_000), 12))
    events = list(zip(numbers, [0, *numbers], strict=False))
    chance.shuffle(events)
    assert begun(events) == numbers


def test_an_event_that_never_comes_does_not_hold_up_the_next_for_good():
    assert begun([(1, 0), (3, 2)]) == [1, 3]
