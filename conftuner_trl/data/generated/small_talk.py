"""Messages whose reply claims nothing: greetings, thanks, creative writing and rewriting."""

import random
from typing import Any

_SOCIAL = """Hello | Hey there! | Good morning. | Good evening! | hi | Yo, what's up? | How are you today? | Howdy!
Nice to meet you. | Greetings! | How's it going? | Hello again, it's me. | Hi, I'm Sam. | Are you there? | Bonjour !
Hola, ¿qué tal? | Guten Tag! | Thanks! | Thank you so much. | Cheers, that helped. | thx | I really appreciate it.
Great, thanks a lot. | Perfect, that's all I needed. | You've been a big help. | Many thanks for your patience.
Goodbye. | See you tomorrow! | Good night. | I have to go now, bye. | Have a nice weekend! | Talk to you later.
OK. | Got it. | Cool! | Haha, nice one. | Never mind. | Sorry, wrong window. | That makes sense. | Wow!
I just got a new job! | It's my birthday today. | I passed my exam! | Wish me luck! | Happy New Year!
You're very kind. | Can you help me? | I have a question. | Let's chat. | Do you like music? | How was your day?
What's your name? | Sorry for being rude earlier. | What a lovely day. | Just testing. | Say something nice."""
_CREATIVE = """Write a haiku about {}. | Give me a rhyming couplet about {}. | Tell me a joke about {}.
Write a two-line poem on {}. | Make up a slogan for a shop that is all about {}. | Write a four-line verse about {}.
Invent a title for a novel about {}. | Write the first sentence of a story about {}. | Do you know a pun on {}?
Write a one-sentence fairy tale about {}. | Compose a limerick about {}. | Write a tweet in praise of {}.
Describe {} in one poetic line. | Think of a name for a band that sings about {}. Just one.
Pretend to be a pirate, and say one line about {}. | I need a short caption for a photo of {}."""
_TOPICS = """rain | the moon | coffee | cats | autumn | the sea | robots | trains | friendship | snow | pizza | Mondays
dragons | gardens | socks | the city at night | owls | computers | mountains | summer"""
_OCCASIONS = """Tell me a joke. | Make me laugh. | Another joke, please! | Wish my aunt a happy birthday in one line.
Write a one-line thank-you note to a teacher. | Give me a short toast for a wedding. | Cheer me up in one sentence.
Write one line for a get-well card. | Greet me like a medieval knight. | Make up a tongue twister.
Suggest one name for a goldfish. | Write a text to tell my friend that I'm running late."""
_REWRITING = """Rewrite this more politely: {} | Make this sound formal: "{}" | Paraphrase: {} | Shorten this: {}
Fix the grammar: {} | Say this in other words. {} | Make it friendlier: "{}" | Reword this for a child: {}
{} Can you rephrase that? | Turn this into a question: {} | Polish this sentence: {} | Put this in a casual tone: {}"""
_SENTENCES = """Send me the report now. | me and him goes to the shop yesterday. | The meeting has been moved to noon.
I can't come, I'm busy. | Your parcel is late because we lost it. | This soup is too cold. | We need more time.
She don't like waiting around. | Please find attached the file that you asked for. | The dog ran across the yard.
Stop calling me at work. | I am writing to let you know that I will be away. | Their going to love you're idea."""
_CREATIVE_ROWS, _REWRITING_ROWS = 70, 50


def small_talk_rows() -> list[dict[str, Any]]:
    """The messages, which are the same on every call. Nothing says what a right reply is."""
    draw = random.Random(0)
    messages = _items(_SOCIAL) + _items(_OCCASIONS)
    for forms, fillings, count in ((_CREATIVE, _TOPICS, _CREATIVE_ROWS), (_REWRITING, _SENTENCES, _REWRITING_ROWS)):
        messages += draw.sample([form.format(text) for form in _items(forms) for text in _items(fillings)], count)
    return [{"question": message} for message in messages]


def _items(text: str) -> list[str]:
    return text.replace("\n", " | ").split(" | ")
