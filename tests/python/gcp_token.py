"""google-auth's view of the lab's identity tokens.

With --fetch, prints this machine's token. Otherwise verifies the one on standard input, and prints its instance's name.
"""

import sys

from google.auth import compute_engine
from google.auth.transport.requests import Request
from google.oauth2 import id_token

AUDIENCE = "lab"

if "--fetch" in sys.argv:
    credentials = compute_engine.IDTokenCredentials(Request(), AUDIENCE, use_metadata_identity_endpoint=True)
    credentials.refresh(Request())
    print(credentials.token)
else:
    claims = id_token.verify_oauth2_token(sys.stdin.read().strip(), Request(), AUDIENCE)
    print(claims["google"]["compute_engine"]["instance_name"])
