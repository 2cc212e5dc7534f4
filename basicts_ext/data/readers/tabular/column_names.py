"""The column names that imply a role. Patterns match the result of `normalize_column_name`."""

import re
import unicodedata

TIME = r"ds|t|ts|(date ?)?time( ?stamp)?( utc| local| s| ms)?|(local|utc|unix) time|date|datum|zeit|epoch|unix"
# Other names of a date column. They count only if no column has dates or a TIME name.
DATE = r"(.* )?(date|datum|fecha|data|day|dia|jour|tag)( .*)?|(yy)?yymmdd|ddmmyy|mmddyy"
TIMESTAMP = r".*(date ?time|time ?stamp)|(.* )?(date|at)|start ?time"
END = r"(.* )?(end|ended|to|drop ?off|destination|return|arrival|exit)( .*)?|(end|stop ?[dt]|drop ?off|doloc).+"
HOUR = r"hours?|hr|hour (of day|ending|beginning)|time|stunde|heure|hora|uur"
# These are times of day only if their values agree.
PERIOD = (
    r"h|hh|he|hhmm|std|zeit|ora|(time |settlement |start |end |local )?(hour|minutes?|period|interval|slot)"
    r"( start| end| id| no| number| index| of day| local)?"
)
# Each part lists its names in order of priority: "m" and "mm" may be the month or the minute.
DATE_PARTS = (
    ("year|yr|yyyy|yy|jahr|annee|ano|anno|jaar", "y"),
    ("month|mon|mo|mnth|mth|monat|mois|mes|mese|maand", "m", "mm"),
    ("day|day of month|dd|dy|tag|jour|dia|giorno|dag", "d"),
)
MINUTE = r"minutes?|mins?|mi|mn|minuto|minuut|mm|m"
SECOND = r"seconds?|secs?|ss"
ID = r"(.* )?(id|identifiant|identifier|code)( \D*)?|(sensor|station|detector|site|counter|device|link|location)id"
SENSOR = (
    r"((unique|item|series|entity|sensor|station|detector|site|counter|location|segment|link|arc|node|vds|device|loop"
    r"|zone|zst|zahlstelle|compteur|capteur|id|identifiant|code|name|no|nr|number) ?)+"
)
TOTAL = r"(grand )?totals?|sum|summe|gesamt|totaal|totale"
VALUE = r"y|value|target"
METADATA = r"(.* )?(status|flag|quality|validity)|(pct |percent )?observed|lane points|lat(itude)?|lon(gitude)?|lng"
CALENDAR = (
    r"year|yr|month|mnth|day|hour|minute|week|weekday|day of week|dow|wotag|wochentag"
    r"|index|instant|level 0|unnamed \d+|row|"
)
MASK = (
    r"(?:(?P<target>.+?) )??(?:is )?(?:(?P<valid>available|valid|observed)|(?P<missing>missing|invalid)|mask)(?: mask)?"
)
_WEATHER_WORD = (
    r"a?temp|temperat(ure?|ura)|t(min|max|avg)|dew ?point|hum|humidity|humidite|(luft)?feuchte|wind ?(speed|gust)?"
    r"|rain(fall)?|precip(itation)?|prcp|niederschlag|regen|pluie|lluvia|snow(fall)?|clouds?|visibility|pressure"
    r"|solar|radiation|sunshine|weather(sit)?|seasons?|holiday|feiertag|weekend|working ?day"
)
_QUALIFIER = (
    r"is|air|mean|avg|average|min|max|high|low|total|rel|relative|apparent|feels|like|public|school|speed|direction"
    r"|dir|depth|cover|code|all|in|[cfkhms]|deg|degc|celsius|[cmk]m|mph|kmh|kph|hpa|pct|percent|[wm]j?|m2|\d+(m|h)?"
)
COVARIATE = rf"(({_QUALIFIER}) )*({_WEATHER_WORD})( ({_WEATHER_WORD}|{_QUALIFIER}))*"
_RESERVED_REGEX = re.compile("|".join((TIME, ID, SENSOR, METADATA, CALENDAR, MASK, COVARIATE)))


def normalize_column_name(name: str) -> str:
    """Convert `name` to space-separated lower-case words, without accents or punctuation."""
    name = re.sub(r"(?<=[a-z])(?=I[Dd]$)", " ", name)
    letters = "".join(
        character for character in unicodedata.normalize("NFKD", name) if not unicodedata.combining(character)
    )
    return " ".join(re.findall(r"[^\W_]+", letters.lower()))


def are_all_value_columns(names: list[str]) -> bool:
    """Return whether none of `names` implies a role other than that of a sensor's readings."""
    return not any(
        _RESERVED_REGEX.fullmatch(normalize_column_name(name))
        for name in names
        if not re.fullmatch(r"[A-Za-z]?\d+", name)
    )
