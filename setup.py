from setuptools import find_namespace_packages, find_packages, setup

# The configs sit at the top of the checkout, and ship inside the package.
configs = [
    "basicts_ext.baselines_configs",
    *(
        f"basicts_ext.baselines_configs.{name}"
        for name in find_namespace_packages("baselines_configs", exclude=["*__pycache__"])
    ),
]
setup(
    packages=find_packages(include=["basicts_ext*"]) + configs,
    package_data={
        "basicts_ext.benchmark": ["*.csv"],
        "basicts_ext.report": ["*.html"],
        "basicts_ext.models.analog": ["*.safetensors"],
    },
    package_dir={"basicts_ext.baselines_configs": "baselines_configs"},
)
