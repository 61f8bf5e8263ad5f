"""Synthetic stories, filled in from templates.

A story samples its slots only once, so the hero and the toy of the first sentence return in
the last. A model that sees only the previous word has to guess them; attention can look them up.
The toy's color is told only once, so a briefly trained model cannot contradict it.
"""

import random


def split_words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


GIRLS = split_words("Lily, Mia, Anna, Sara, Lucy, Emma, Amy, Sue, Kate, Rose, Molly, Zoe")
BOYS = split_words("Tom, Ben, Max, Sam, Tim, Jack, Leo, Bob, Joe, Dan, Finn, Alex")
WORDS = {
    "trait": split_words("little, kind, brave, shy, happy, clever, silly, curious, gentle, busy"),
    "color": split_words("red, blue, green, yellow, pink, purple, white, brown, shiny, soft"),
    "toy": split_words(
        "ball, kite, hat, boat, drum, book, doll, cup, bell, truck, box, flag, train"
    ),
    "animal": split_words(
        "dog, cat, bird, frog, duck, fox, bear, rabbit, mouse, pig, goat, turtle"
    ),
    "place": split_words("park, garden, forest, beach, farm, river, pond, hill, yard, market"),
    "spot": split_words("tree, rock, bush, bench, fence, log, wall, gate"),
    "weather": split_words("sunny, windy, rainy, cold, warm, cloudy"),
    "food": split_words("cake, soup, bread, apples, cookies, berries, pie, cheese"),
    "parent": split_words("mom, dad, grandma, grandpa"),
    "sad": split_words("sad, worried, upset, scared"),
    "glad": split_words("happy, glad, proud, thankful"),
}

OPENINGS = [
    "Once upon a time, there was a {trait} {child} named {hero} who had a {color} {toy}.",
    "Once there was a {trait} {child} named {hero}, and {she} loved {her} {color} {toy}.",
    "One morning, a {trait} {child} named {hero} got a {color} {toy} from {her} {parent}.",
    "A {trait} {child} named {hero} lived near the {place} with {her} {color} {toy}.",
]
OUTINGS = [
    "One {weather} day, {hero} took the {toy} to the {place}.",
    "It was a {weather} day, so {hero} went to the {place} with {her} {toy}.",
    "After lunch, {hero} and {her} {parent} walked to the {place}.",
    "{She} liked to play with it at the {place} every day.",
]
# A plot is a list of steps, and a step is a list of alternative templates.
LOST_TOY_PLOT = [
    [
        "{She} put the {toy} down to eat some {food}. When {she} looked again, it was gone!",
        "{She} ran so fast that {she} dropped the {toy}, and {she} could not find it.",
        "Then a big wind came and took the {toy} away.",
    ],
    [
        '{hero} was {sad}. "Where is my {toy}?" {she} asked.',
        "{hero} looked and looked, but the {toy} was not there. {She} felt {sad}.",
    ],
    [
        'A {animal} came by and said, "Do not cry, {hero}. I will help you."',
        '{Her} friend {friend} came with a {animal}. "We can look together," said {friend}.',
    ],
    [
        "The {animal} looked behind the {spot}, and there was the {toy}!",
        "At last the {animal} found the {toy} next to a {spot}.",
    ],
]
SHARED_TOY_PLOT = [
    [
        "There {she} saw {friend}, who sat by a {spot} with nothing to play with.",
        "{Her} friend {friend} was there too, with a small {animal}.",
    ],
    [
        '"Can I play with your {toy}?" asked {friend}. "No, it is mine!" said {hero}.',
        "{friend} wanted the {toy}, but {hero} did not want to share.",
    ],
    [
        "{friend} was {sad}, and soon {hero} felt {sad} too.",
        "But it was no fun to play alone. {hero} saw that {friend} was {sad}.",
    ],
    [
        '"I am sorry, {friend}," {she} said. "We can take turns."',
        "So {she} gave the {toy} to {friend}, and {friend} gave {hero} some {food}.",
    ],
]
BROKEN_TOY_PLOT = [
    [
        "A {animal} jumped out from behind a {spot}, and the {toy} fell and broke.",
        "{She} threw the {toy} too high. It hit a {spot} and broke.",
    ],
    [
        '"Oh no, my {toy}!" cried {hero}. {She} was very {sad}.',
        "{hero} tried to fix it, but it was too hard. {She} felt {sad}.",
    ],
    [
        '{Her} {parent} said, "Do not worry, {hero}. We can fix it."',
        'Then {her} friend {friend} came. "Let me help you," said {friend}.',
    ],
    [
        "They worked all day, and soon the {toy} was as good as new.",
        "They used some glue and some paint, and the {toy} looked new again.",
    ],
]
REWARDS = [
    '"Thank you!" said {hero}. {She} was so {glad}.',
    "They all sat by the {spot} and ate {food}.",
    "They laughed and played at the {place} until the sun went down.",
    "{hero} felt {glad} to have such a good friend.",
]
ENDINGS = [
    "From that day on, {hero} took good care of {her} {toy}.",
    "That night, {hero} fell asleep with the {toy} next to {her} bed.",
    "Then {hero} went home with the {toy} and told {her} {parent} all about it.",
    "{hero} never forgot that day at the {place} with {her} {toy}.",
]


def generate_story(rng: random.Random) -> str:
    slots = sample_slots(rng)
    plot = rng.choice([LOST_TOY_PLOT, SHARED_TOY_PLOT, BROKEN_TOY_PLOT])
    paragraphs = [[OPENINGS, OUTINGS], plot, [REWARDS, ENDINGS]]
    template = "\n".join(" ".join(map(rng.choice, steps)) for steps in paragraphs)
    return template.format(**slots)


def sample_slots(rng: random.Random) -> dict[str, str]:
    hero, friend = rng.sample(GIRLS + BOYS, 2)
    child, she, her = ("girl", "she", "her") if hero in GIRLS else ("boy", "he", "his")
    slots = {slot: rng.choice(words) for slot, words in WORDS.items()}
    slots.update(hero=hero, friend=friend, child=child)
    slots.update(she=she, her=her, She=she.title(), Her=her.title())
    return slots
