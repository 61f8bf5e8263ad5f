"""Loading a data set with the `datasets` library, and saving its splits for our readers."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import pyarrow.parquet as pq
from datasets.utils.file_utils import xopen

from .. import UserError
from .records import format_names
from .sources import detect_splits, select_validation_split

BATCH_ROWS = 1000
STREAM_BUFFER_BYTES = 2**20
MAX_CSV_COLUMNS = 1000


def load_splits(
    dataset: str, subset: str | None, revision: str | None, is_local: bool, is_partial: bool
) -> dict[str, Any]:
    """Return each split by name. It is streamed if it is local or only partly needed, and is
    otherwise downloaded whole into the library's cache."""
    # Its default also queries the hub's dataset viewer, which a mirror (HF_ENDPOINT) does not have.
    datasets.config.USE_PARQUET_EXPORT = False
    builder = datasets.load_dataset_builder(dataset, subset, revision=revision)
    if builder.name == "csv":
        # By default pandas would read the text "NA" as missing, and "007" as the number 7.
        options: dict[str, Any] = {"keep_default_na": False, "na_values": [""]}
        if builder.info.features is None:
            options["converters"] = dict.fromkeys(range(MAX_CSV_COLUMNS), str)
        builder = datasets.load_dataset_builder(dataset, subset, revision=revision, **options)

    if not is_local and not is_partial:
        try:
            builder.download_and_prepare()
        except datasets.exceptions.DatasetGenerationError as error:
            raise (error.__cause__ or error) from None  # its own message names no cause
        return builder.as_dataset()
    splits = builder.as_streaming_dataset()
    if is_partial and builder.name == "parquet" and builder.config.filters is None:
        for name, split in splits.items():
            features = drop_binary_columns(split).features
            # A tuple, because a list among these arguments would be read as a list of shards.
            arguments = {"urls": tuple(builder.config.data_files[name]), "columns": tuple(features)}
            splits[name] = datasets.IterableDataset.from_generator(
                stream_parquet_rows, features, gen_kwargs=arguments
            )
    return splits


def stream_parquet_rows(urls: tuple[str, ...], columns: tuple[str, ...]) -> Iterator[dict]:
    """Read only the bytes that are needed, with the library's retries. Its own parquet reader
    fetches a whole row group, which may be the whole file, in threads that can hang the exit."""
    for url in urls:
        with xopen(url, "rb") as file:
            table = pq.ParquetFile(file, buffer_size=STREAM_BUFFER_BYTES, pre_buffer=False)
            for batch in table.iter_batches(BATCH_ROWS, columns=list(columns), use_threads=False):
                yield from batch.to_pylist()


def select_splits(names: list[str], requested: str | None) -> tuple[str, str | None]:
    """Return the names of the training split and of the validation split, if there is one."""
    if requested is not None:
        candidates = [name for name in names if name == requested]
    elif "train" in names:
        candidates = ["train"]
    else:
        candidates = [name for name in names if detect_splits(name) == ["train"]]
        if len(names) == 1 and not detect_splits(names[0]):
            candidates = names
    if not candidates:
        raise UserError(
            f"the data set has no split {requested or 'train'!r}. It has {format_names(names)}: "
            "name the one to train on with --split."
        )
    train = candidates[0]
    # For train_sft, prefer test_sft to test_gen.
    others = [name for name in names if name != train]
    others.sort(key=lambda name: set(name.split("_")).isdisjoint(train.split("_")))
    return train, select_validation_split(others)


def drop_binary_columns(split: Any) -> Any:
    """Drop images and audio, which are large and need other libraries to decode."""
    if split.features is None:
        return split
    fields = split.features.arrow_schema
    return split.remove_columns([field.name for field in fields if "binary" in str(field.type)])


def save_split(split: Any, limit: int | None, path_stem: Path, progress_bar: Any) -> Path:
    """Save the first `limit` rows, and return the file's path. A flat table is saved as parquet.
    Nested rows, such as chats, may have no common schema, and are saved as JSON Lines."""
    split = drop_binary_columns(split)
    features = split.features
    if limit is not None:
        split = split.take(limit)

    if features and all(isinstance(feature, datasets.Value) for feature in features.values()):
        path = path_stem.with_suffix(".parquet")
        schema = features.arrow_schema.remove_metadata()
        with pq.ParquetWriter(path, schema, compression="zstd") as writer:
            for table in split.with_format("arrow").iter(BATCH_ROWS):
                writer.write_table(table.select(schema.names).cast(schema))
                progress_bar.update(len(table))
        return path

    path = path_stem.with_suffix(".jsonl")
    with path.open("w", encoding="utf-8", newline="\n") as file:
        for row in split:
            file.write(json.dumps(row, default=str) + "\n")
            progress_bar.update()
    return path
