"""With Microsoft's own client: prints a scale set's machines, deletes the first, and asks for two again."""

import json
import os

from azure.identity import ManagedIdentityCredential
from azure.mgmt.compute import ComputeManagementClient

SET = ("prod", "prod-workers")

compute = ComputeManagementClient(
    ManagedIdentityCredential(), "11111111-2222-3333-4444-555555555555", connection_verify=os.environ["SSL_CERT_FILE"]
)
machines = list(compute.virtual_machine_scale_set_vms.list(*SET, expand="instanceView"))
print(
    json.dumps([[it.os_profile.computer_name, it.vm_id.lower(), it.instance_view.statuses[-1].code] for it in machines])
)

compute.virtual_machine_scale_set_vms.begin_delete(*SET, machines[0].instance_id).result()
sku = compute.virtual_machine_scale_sets.get(*SET).sku
compute.virtual_machine_scale_sets.begin_update(*SET, {"sku": {"name": sku.name, "capacity": 2}}).result()
