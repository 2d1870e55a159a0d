"""The classes and published class splits of the built-in data sets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from trainables.data.splits import Split, split_consecutively


@dataclass(frozen=True, eq=False)
class DatasetInfo:
    """A built-in data set: its class names, and its published split for each value of `setting`."""

    name: str
    classes: tuple[str, ...]
    splits: dict[str, Split]
    incomplete_classes: tuple[str, ...] = ()  # absent from some domain of the published data set


def _define_dataset(name: str, classes: Sequence[str], **setting_to_counts: tuple[int, int, int]) -> DatasetInfo:
    """Each keyword is a setting, with its counts of shared, source-private and unknown classes.

    The three roles take consecutive entries of `classes`. The `closed` split, which shares them all, is added.
    """
    splits = {
        setting: split_consecutively(classes, *counts)
        for setting, counts in ({"closed": (len(classes), 0, 0)} | setting_to_counts).items()
    }
    return DatasetInfo(name, tuple(classes), splits)


# Cho (2021) has no open_partial split of the digits, so 4/3/3 is this project's choice.
DIGITS = _define_dataset("digits", "0123456789", partial=(5, 5, 0), open=(5, 0, 5), open_partial=(4, 3, 3))

# The first ten classes are those that Caltech-256 also has.
_OFFICE_31_CLASSES = """
    back_pack bike calculator headphones keyboard laptop_computer monitor mouse mug projector
    bike_helmet bookcase bottle desk_chair desk_lamp desktop_computer file_cabinet letter_tray mobile_phone
    paper_notebook
    pen phone printer punchers ring_binder ruler scissors speaker stapler tape_dispenser trash_can
"""
OFFICE_31 = _define_dataset("office31", _OFFICE_31_CLASSES.split(), partial=(10, 21, 0), open_partial=(10, 10, 11))
OFFICE_31.splits["open"] = split_consecutively(OFFICE_31.classes[:10] + OFFICE_31.classes[20:], 10, 0, 11)

_OFFICE_HOME_CLASSES = """
    Alarm_Clock Backpack Batteries Bed Bike Bottle Bucket Calculator Calendar Candles Chair Clipboards Computer Couch
    Curtains Desk_Lamp Drill Eraser Exit_Sign Fan File_Cabinet Flipflops Flowers Folder Fork Glasses Hammer Helmet
    Kettle Keyboard Knives Lamp_Shade Laptop Marker Monitor Mop Mouse Mug Notebook Oven Pan Paper_Clip Pen Pencil
    Postit_Notes Printer Push_Pin Radio Refrigerator Ruler Scissors Screwdriver Shelf Sink Sneakers Soda Speaker Spoon
    Table Telephone ToothBrush Toys Trash_Can TV Webcam
"""
OFFICE_HOME = _define_dataset(
    "office_home", _OFFICE_HOME_CLASSES.split(), partial=(25, 40, 0), open=(25, 0, 40), open_partial=(10, 5, 50)
)

_VISDA_CLASSES = "aeroplane bicycle bus car horse knife motorcycle person plant skateboard train truck"
VISDA = _define_dataset("visda", _VISDA_CLASSES.split(), partial=(6, 6, 0), open_partial=(6, 3, 3))
_VEHICLES = ("bicycle", "bus", "car", "motorcycle", "train", "truck")
VISDA.splits["open"] = Split(_VEHICLES, (), tuple(name for name in VISDA.classes if name not in _VEHICLES))

# In the order of the official labels. The training list of `painting` has no t-shirt.
_DOMAINNET_CLASSES = """
    aircraft_carrier airplane alarm_clock ambulance angel animal_migration ant anvil apple arm asparagus axe backpack
    banana bandage barn baseball baseball_bat basket basketball bat bathtub beach bear beard bed bee belt bench bicycle
    binoculars bird birthday_cake blackberry blueberry book boomerang bottlecap bowtie bracelet brain bread bridge
    broccoli broom bucket bulldozer bus bush butterfly cactus cake calculator calendar camel camera camouflage campfire
    candle cannon canoe car carrot castle cat ceiling_fan cello cell_phone chair chandelier church circle clarinet clock
    cloud coffee_cup compass computer cookie cooler couch cow crab crayon crocodile crown cruise_ship cup diamond
    dishwasher diving_board dog dolphin donut door dragon dresser drill drums duck dumbbell ear elbow elephant envelope
    eraser eye eyeglasses face fan feather fence finger fire_hydrant fireplace firetruck fish flamingo flashlight
    flip_flops floor_lamp flower flying_saucer foot fork frog frying_pan garden garden_hose giraffe goatee golf_club
    grapes grass guitar hamburger hammer hand harp hat headphones hedgehog helicopter helmet hexagon hockey_puck
    hockey_stick horse hospital hot_air_balloon hot_dog hot_tub hourglass house house_plant hurricane ice_cream jacket
    jail kangaroo key keyboard knee knife ladder lantern laptop leaf leg light_bulb lighter lighthouse lightning line
    lion lipstick lobster lollipop mailbox map marker matches megaphone mermaid microphone microwave monkey moon
    mosquito motorbike mountain mouse moustache mouth mug mushroom nail necklace nose ocean octagon octopus onion oven
    owl paintbrush paint_can palm_tree panda pants paper_clip parachute parrot passport peanut pear peas pencil penguin
    piano pickup_truck picture_frame pig pillow pineapple pizza pliers police_car pond pool popsicle postcard potato
    power_outlet purse rabbit raccoon radio rain rainbow rake remote_control rhinoceros rifle river roller_coaster
    rollerskates sailboat sandwich saw saxophone school_bus scissors scorpion screwdriver sea_turtle see_saw shark sheep
    shoe shorts shovel sink skateboard skull skyscraper sleeping_bag smiley_face snail snake snorkel snowflake snowman
    soccer_ball sock speedboat spider spoon spreadsheet square squiggle squirrel stairs star steak stereo stethoscope
    stitches stop_sign stove strawberry streetlight string_bean submarine suitcase sun swan sweater swing_set sword
    syringe table teapot teddy-bear telephone television tennis_racquet tent The_Eiffel_Tower The_Great_Wall_of_China
    The_Mona_Lisa tiger toaster toe toilet tooth toothbrush toothpaste tornado tractor traffic_light train tree triangle
    trombone truck trumpet t-shirt umbrella underwear van vase violin washing_machine watermelon waterslide whale wheel
    windmill wine_bottle wine_glass wristwatch yoga zebra zigzag
"""
DOMAINNET = replace(
    _define_dataset("domainnet", _DOMAINNET_CLASSES.split(), open_partial=(150, 50, 145)),
    incomplete_classes=("t-shirt",),
)

# The class names of these data sets identify a copy. DomainNet's are common words, and its lists have two numberings.
DATASETS = (DIGITS, OFFICE_31, OFFICE_HOME, VISDA)
