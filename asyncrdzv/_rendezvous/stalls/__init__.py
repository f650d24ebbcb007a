"""Finding the rank that keeps the others waiting in a collective, and going on without it.

Watchdog   on every rank: notices a long wait, and answers the question that follows
Inquiry    on the rank that has asked: reads the answers, and names the rank that has not come
WorkMeter  on a rank that has not come: tells whether it is at work
"""

from asyncrdzv._rendezvous.stalls.watchdog import IdlePolicy, ThreadSample, Watchdog
from asyncrdzv._rendezvous.stalls.work import WorkMeter

__all__ = ["IdlePolicy", "ThreadSample", "Watchdog", "WorkMeter"]
