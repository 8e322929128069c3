"""`facewarp serve` under load, against the library: python -m bench.service [--seconds 120] [--clients 16]

Both sides identify LFW files on every core, while one more thread enrolls and removes people. They alternate in
rounds. The clients run on the same machine. An answer is wrong unless the library, with no concurrency, gives the same
person and score for one of the states that the gallery passes through.
"""

import argparse
import collections
import contextlib
import http.client
import itertools
import json
import os
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import cv2

import facewarp as fw
from devtools.splits import load_task

type Answer = tuple[tuple[object, float], ...]

_TEMPORARY_PERSON_COUNT = 3
_CHANGE_INTERVAL_SECONDS = 0.25
_BOUNDARY = secrets.token_hex(16)
_TOKEN = secrets.token_urlsafe(32)


@dataclass
class Workload:
    probes: list[bytes]
    temporary_people: dict[str, tuple[bytes, int]]
    """Each one's reference photo, and the index of their probe."""
    expected: dict[str | None, list[Answer]]
    """Each probe's answer while that temporary person, or none, is enrolled."""


class LibraryClient:
    def __init__(self, gallery: fw.Gallery) -> None:
        self.enroll = gallery.add
        self.remove = gallery.remove
        self._gallery = gallery

    def identify(self, photo: bytes) -> Answer:
        return tuple((match.person, round(match.score, 3)) for match in self._gallery.identify_all(photo, top=1))

    def close(self) -> None:
        pass


class HttpClient:
    def __init__(self, port: int) -> None:
        self._connection = http.client.HTTPConnection("127.0.0.1", port)
        self.close = self._connection.close

    def enroll(self, person: str, photo: bytes) -> None:
        self._send("POST", "/v1/enroll", photo=photo, person=person.encode())

    def remove(self, person: str) -> None:
        self._send("DELETE", f"/v1/people/{person}")

    def identify(self, photo: bytes) -> Answer:
        matches = self._send("POST", "/v1/identify", photo=photo)["matches"]
        return tuple((match["person"], round(match["score"], 3)) for match in matches)

    def _send(self, method: str, path: str, **fields: bytes) -> dict:
        body = b""
        for name, value in fields.items():
            disposition = f'form-data; name="{name}"' + ('; filename="photo.jpg"' if name == "photo" else "")
            body += f"--{_BOUNDARY}\r\nContent-Disposition: {disposition}\r\n\r\n".encode() + value + b"\r\n"
        headers = {"Authorization": f"Bearer {_TOKEN}", "Content-Type": f"multipart/form-data; boundary={_BOUNDARY}"}
        self._connection.request(method, path, body + f"--{_BOUNDARY}--\r\n".encode(), headers)
        response = self._connection.getresponse()
        if response.status != 200:
            raise SystemExit(f"{method} {path} got status {response.status}: {response.read()!r}")
        return json.load(response)


def prepare_workload(gallery: fw.Gallery, person_count: int) -> Workload:
    task = load_task("photos-lfw")
    mated = {probe.person: probe for probe in task.probes if not probe.is_non_mated}
    results = gallery.add_all([fw.Entry(sample.person, sample.path) for sample in task.gallery[:person_count]])
    samples = [
        sample for sample, result in zip(task.gallery, results, strict=False) if isinstance(result, fw.Enrolment)
    ]
    probes = [mated[sample.person] for sample in samples]
    probes += [probe for probe in task.probes if probe.is_non_mated][: person_count // 2]
    temporary_people = {
        sample.person: (sample.path.read_bytes(), index)
        for index, sample in enumerate(samples[:_TEMPORARY_PERSON_COUNT])
    }
    gallery.remove(*temporary_people)
    photos = [probe.path.read_bytes() for probe in probes]
    client = LibraryClient(gallery)
    expected: dict[str | None, list[Answer]] = {None: list(map(client.identify, photos))}
    for person, (photo, _) in temporary_people.items():
        client.enroll(person, photo)
        expected[person] = list(map(client.identify, photos))
        client.remove(person)
    return Workload(photos, temporary_people, expected)


def run_load(
    create_client: Callable[[], LibraryClient | HttpClient], workload: Workload, client_count: int, seconds: float
) -> collections.Counter[str]:
    """Return the counts of answers, wrong answers and changes, and the elapsed milliseconds."""
    is_done = threading.Event()
    indices = itertools.cycle(range(len(workload.probes)))

    def identify_until_done() -> collections.Counter[str]:
        counts = collections.Counter[str]()
        with contextlib.closing(create_client()) as client:
            while not is_done.is_set():
                index = next(indices)
                answer = client.identify(workload.probes[index])
                counts.update(answers=1, wrong=all(answer != answers[index] for answers in workload.expected.values()))
        return counts

    def change_until_done() -> collections.Counter[str]:
        """This client knows the gallery's state, so it also detects a stale answer."""
        counts = collections.Counter[str]()
        with contextlib.closing(create_client()) as client:
            for person, (photo, index) in itertools.cycle(workload.temporary_people.items()):
                for state in person, None:
                    if state:
                        client.enroll(person, photo)
                    else:
                        client.remove(person)
                    is_wrong = client.identify(workload.probes[index]) != workload.expected[state][index]
                    counts.update(answers=1, changes=1, wrong=is_wrong)
                    is_done.wait(_CHANGE_INTERVAL_SECONDS)
                if is_done.is_set():
                    break
        return counts

    with ThreadPoolExecutor(client_count + 1) as pool:
        start = time.perf_counter()
        writer = pool.submit(change_until_done)
        readers = [pool.submit(identify_until_done) for _ in range(client_count)]
        time.sleep(seconds)
        is_done.set()
        counts = sum((reader.result() for reader in readers), collections.Counter[str]())
        counts["milliseconds"] = round(1000 * (time.perf_counter() - start))
        return counts + writer.result()


@contextlib.contextmanager
def start_server(gallery_path: Path) -> Iterator[int]:
    command = [sys.executable, "-m", "facewarp", "serve", str(gallery_path), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"FACEWARP_TOKEN": _TOKEN}) as process:
        try:
            yield int(process.stdout.readline().rpartition(b":")[2])
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="for each side, over all rounds")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--people", type=int, default=100)
    options = parser.parse_args()
    cv2.setNumThreads(1)
    with tempfile.TemporaryDirectory() as directory, fw.Gallery(Path(directory, "people.facewarp")) as gallery:
        workload = prepare_workload(gallery, options.people)
        gallery.n_jobs = 1
        totals = collections.defaultdict(collections.Counter[str])
        with start_server(gallery.path) as port:
            sides = {
                "library": (lambda: LibraryClient(gallery), os.process_cpu_count()),
                "service": (lambda: HttpClient(port), options.clients),
            }
            for _, (name, (create_client, client_count)) in itertools.product(range(options.rounds), sides.items()):
                totals[name] += run_load(create_client, workload, client_count, options.seconds / options.rounds)
    rates = {name: 1000 * counts["answers"] / counts["milliseconds"] for name, counts in totals.items()}
    print("| | photos a second | answers | wrong answers | enrollments and removals |\n| --- | --- | --- | --- | --- |")
    for name, counts in totals.items():
        print(f"| {name} | {rates[name]:.1f} | {counts['answers']:,} | {counts['wrong']} | {counts['changes']} |")
    print(f"\nEvery status was 200. The service has {rates['service'] / rates['library']:.0%} of the throughput.")


if __name__ == "__main__":
    main()
