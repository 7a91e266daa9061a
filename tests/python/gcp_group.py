"""With Google's own client: prints a group's instances, deletes the first, and asks for two again."""

import json
import os

import google_auth_httplib2
import httplib2
from google.auth import compute_engine
from googleapiclient.discovery import build

PROJECT = "acme-prod"
GROUP = {"project": PROJECT, "region": "europe-west1", "instanceGroupManager": "prod-workers"}

http = httplib2.Http(ca_certs=os.environ["SSL_CERT_FILE"])
compute = build("compute", "v1", http=google_auth_httplib2.AuthorizedHttp(compute_engine.Credentials(), http))
groups = compute.regionInstanceGroupManagers()

members = []
request = groups.listManagedInstances(**GROUP)
while request:
    page = request.execute()
    members += page["managedInstances"]
    request = groups.listManagedInstances_next(request, page)

instances = [
    compute.instances().get(project=PROJECT, zone=member["instance"].split("/")[-3], instance=member["id"]).execute()
    for member in members
]
print(json.dumps([[it["name"], it["networkInterfaces"][0]["networkIP"]] for it in instances]))

groups.deleteInstances(**GROUP, body={"instances": [members[0]["instance"]]}).execute()
groups.resize(**GROUP, size=2).execute()
