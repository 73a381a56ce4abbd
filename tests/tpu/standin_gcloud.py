"""A stand-in for `gcloud compute tpus`, whose workers are local shells, each with a HOME of its own.

It knows only flags that gcloud 528 has for each command, and refuses any other, as gcloud does. All
state is in `cloud.json` in the folder $STANDIN_CLOUD; `standin_cloud.Cloud` sets that up and steers it.
"""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys

COMMON = "zone project quiet format"
FLAGS = {
    "tpu-vm create": "version accelerator-type spot reserved labels service-account internal-ips",
    "tpu-vm list": "",
    "tpu-vm delete": "",
    "tpu-vm ssh": "worker command internal-ip",
    "tpu-vm scp": "worker recurse",
    "queued-resources create": "runtime-version node-id accelerator-type spot reserved labels",
    "queued-resources list": "",
    "queued-resources delete": "force",
}
SWITCHES = {"quiet", "spot", "reserved", "internal-ips", "internal-ip", "recurse", "force"}
TYPES = {"v5litepod-4": (1, "v2-alpha-tpuv5-lite"), "v4-16": (2, "tpu-ubuntu2204-base")}
"""The hosts and the software of each accelerator type on offer."""


def fail(message, status=1):
    print(f"ERROR: (gcloud.compute.tpus) {message}", file=sys.stderr)
    sys.exit(status)


@contextlib.contextmanager
def state(root):
    with open(f"{root}/cloud.json", "r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        cloud = json.load(file)
        try:
            yield cloud
        finally:
            file.seek(0)
            file.truncate()
            json.dump(cloud, file)


def power_off(home):
    """Kills every process of the workers under this folder."""
    for _ in range(2):  # One may have forked meanwhile.
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
                if f"STANDIN_WORKER={home}/".encode() in file.read():
                    os.kill(int(pid), signal.SIGKILL)


def new_node(root, cloud, name, accelerator_type, labels):
    cloud["nodes_made"] += 1
    disk = f"{root}/disks/{cloud['nodes_made']}"
    hosts = TYPES[accelerator_type][0]
    for index in range(hosts):
        os.makedirs(f"{disk}/{index}")
    cloud["nodes"][name] = {
        "name": f"projects/p/locations/z/nodes/{name}",
        "state": "READY",
        "acceleratorType": accelerator_type,
        "networkEndpoints": [{"ipAddress": "127.0.0.1"}] * hosts,
        **({"labels": labels} if labels else {}),
        "disk": disk,
    }
    return cloud["nodes"][name]


def hosts_of(node):
    return TYPES[node["acceleratorType"]][0]


def remove_node(cloud, name):
    if node := cloud["nodes"].pop(name, None):
        power_off(node["disk"])
        os.rename(node["disk"], f"{node['disk']}-deleted")  # Tests look at what was on it.


def parse(arguments):
    verb = " ".join(arguments[2:4])
    if arguments[:2] != ["compute", "tpus"] or verb not in FLAGS:
        fail(f"Invalid choice: {arguments[:4]}", 2)
    names, flags = [], {}
    for word in arguments[4:]:
        flag, has_value, value = word[2:].partition("=")
        if not word.startswith("-"):
            names.append(word)
        elif flag not in f"{COMMON} {FLAGS[verb]}".split() or (flag in SWITCHES) == bool(has_value):
            fail(f"unrecognized arguments: {word}", 2)
        else:
            flags[flag] = value
    if "zone" not in flags or len(names) != {"list": 0, "scp": 2}.get(arguments[3], 1):
        fail("a zone and the resource's name are required", 2)
    if arguments[3] == "delete" and "quiet" not in flags:
        fail("This prompt could not be answered because you are not in an interactive session.")
    return verb, names, flags


def create(root, cloud, name, flags, queued):
    kind, version = flags.get("accelerator-type"), flags.get("runtime-version" if queued else "version")
    if kind not in TYPES or version != TYPES[kind][1]:
        fail(f"INVALID_ARGUMENT: {kind} with {version} isn't offered in this zone")
    if name in cloud["nodes"] or name in cloud["requests"]:
        fail(f"ALREADY_EXISTS: {name}")
    labels = dict(pair.split("=") for pair in flags.get("labels", "").split(",") if pair)
    if not queued:
        new_node(root, cloud, name, kind, labels)
        return
    cloud["requests"][name] = {
        "name": f"projects/p/locations/z/queuedResources/{name}",
        "state": {"state": "WAITING_FOR_RESOURCES"},
        "tpu": {
            "nodeSpec": [{"nodeId": flags["node-id"], "node": {"acceleratorType": kind, "labels": labels}}]
        },
    }


def delete(cloud, name, flags, queued):
    if name not in cloud["requests" if queued else "nodes"]:
        fail(f"NOT_FOUND: {name}")
    if queued:
        node = cloud["requests"][name]["tpu"]["nodeSpec"][0]["nodeId"]
        if node in cloud["nodes"] and "force" not in flags:
            fail("FAILED_PRECONDITION: the queued resource has nodes")
        del cloud["requests"][name]
        remove_node(cloud, node)
    elif "queuedResource" in cloud["nodes"][name]:
        fail("FAILED_PRECONDITION: the node belongs to a queued resource")
    else:
        remove_node(cloud, name)


def ssh(root, node, workers, command):
    def connect(index):
        home = f"{node['disk']}/{index}"
        with open(f"{root}/worker_environment.json") as file:  # As with ssh, none of the caller's.
            environment = json.load(file)
        environment |= {"HOME": home, "STANDIN_WORKER": home, "STANDIN_INDEX": str(index)}
        environment |= {"STANDIN_HOSTS": str(hosts_of(node))}
        return subprocess.Popen(["bash", "-c", command], cwd=home, env=environment, stdin=subprocess.DEVNULL)

    statuses = [shell.wait() for shell in [connect(index) for index in workers]]
    return next(filter(None, statuses), 0)


def main(root, arguments):
    with state(root) as cloud:
        cloud["calls"].append(arguments)
        verb, names, flags = parse(arguments)
        # A fault is for the next few calls that hold its words. Without an error, the call runs twice.
        fault = next((f for f in cloud["faults"] if f["times"] and f["words"] in " ".join(arguments)), {})
        if fault:
            fault["times"] -= 1
        if fault.get("error") and not fault["after"]:
            fail(fault["error"])
        group, action = verb.split()
        queued = group == "queued-resources"
        if action == "list":
            print(json.dumps(list(cloud["requests" if queued else "nodes"].values())))
        elif action == "create":
            create(root, cloud, names[0], flags, queued)
        elif action == "delete":
            delete(cloud, names[0], flags, queued)
        else:
            name, _, destination = names[-1].partition(":")
            node = cloud["nodes"].get(name) or fail(f"NOT_FOUND: {name}")
            if node["state"] != "READY":
                fail(f'This TPU has state "{node["state"]}", so it cannot be currently SSH\'ed into.')
    status = 0
    if action in ("ssh", "scp"):
        chosen = flags.get("worker", "0")
        workers = range(hosts_of(node)) if chosen == "all" else [int(chosen)]
        for _ in range(2 if fault and not fault["error"] else 1):
            if action == "ssh":
                status = ssh(root, node, workers, flags["command"])
            else:
                for index in workers:
                    shutil.copy(names[0], f"{node['disk']}/{index}/{destination}")
    if fault.get("error"):
        fail(fault["error"])
    return status


if __name__ == "__main__":
    sys.exit(main(os.environ["STANDIN_CLOUD"], sys.argv[1:]))
