#!/opt/kernelserve/bin/python -IS
"""Succeeds if the service in this container is ready."""

import os
import ssl
import sys
from http.client import HTTPConnection, HTTPSConnection

port = int(os.environ.get("KERNELSERVE_PORT") or 8000)
if os.environ.get("KERNELSERVE_SSL_CERTFILE"):
    # The certificate is for the service's public name, and nothing secret is sent.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    connection = HTTPSConnection("127.0.0.1", port, timeout=4, context=context)
else:
    connection = HTTPConnection("127.0.0.1", port, timeout=4)

try:
    connection.request("GET", "/readyz")
    status = connection.getresponse().status
except OSError as error:
    sys.exit(f"no answer on port {port}: {error}")
if status != 200:
    sys.exit(f"/readyz answered {status}")
