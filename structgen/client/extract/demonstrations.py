"""Made-up jobs that show a small model the task: copy from the text, leave out what it lacks, and stop."""

from typing import Any

# For each, its list of fields and some texts with their records.
DEMONSTRATIONS: list[tuple[str, list[tuple[str, dict[str, Any]]]]] = [
    (
        """Fields:
- seller: string | null (Who sells it)
- make: string | null (The maker of the car)
- colour: string | null
- fuel: "diesel" | "electric" | "petrol" | null
- mileage: string | null (How far it has been driven)
- damaged: true | false | null
- town: string | null (Where it is)""",
        [
            (
                "Selling my old green Volvo, runs on diesel, pick it up in Leeds.",
                {
                    "seller": None,
                    "make": "Volvo",
                    "colour": "green",
                    "fuel": "diesel",
                    "mileage": None,
                    "damaged": None,
                    "town": "Leeds",
                },
            ),
            (
                "Harbour Motors offers a van with 80,000 km and no damage.",
                {
                    "seller": "Harbour Motors",
                    "make": None,
                    "colour": None,
                    "fuel": None,
                    "mileage": "80,000 km",
                    "damaged": False,
                    "town": None,
                },
            ),
        ],
    ),
    (
        """Fields:
- rooms: list of object
  - count: integer
  - bed: "double" | "single" | "twin" | null
  - wanted: list of ("balcony" | "bath" | "cot" | "desk" | "fridge" | "safe")
  - unwanted: list of ("balcony" | "bath" | "cot" | "desk" | "fridge" | "safe")
- cars: list of object
  - count: integer
  - class: "compact" | "estate\"""",
        [
            (
                "we need two twin rooms with a desk and a bath but no balcony",
                {
                    "rooms": [{"count": 2, "bed": "twin", "wanted": ["desk", "bath"], "unwanted": ["balcony"]}],
                    "cars": [],
                },
            ),
            (
                "a room with a safe please and three compact cars",
                {
                    "rooms": [{"count": 1, "bed": None, "wanted": ["safe"], "unwanted": []}],
                    "cars": [{"count": 3, "class": "compact"}],
                },
            ),
        ],
    ),
    (
        """Fields:
- role: string | null (The job title)
- employer: string | null (The name of the firm)
- salary: string | null (The pay)
- language: string | null (A language that is needed)
- contact: string | null (A person to write to)
- remote: true | false | null
- start: string | null (When it begins)""",
        [
            (
                "Wanted from next Monday: a welder who speaks Polish.",
                {
                    "role": "welder",
                    "employer": None,
                    "salary": None,
                    "language": "Polish",
                    "contact": None,
                    "remote": None,
                    "start": "next Monday",
                },
            )
        ],
    ),
]
