"""A boto3 client for a loopback backend, and the check that AWS would make of its signatures."""

import time
from datetime import datetime

import boto3
import botocore.auth
import botocore.awsrequest
import botocore.credentials

KEY = "k" * 32


def aws(service, backend):
    keys = {"aws_access_key_id": "AKIAIOSFODNN7EXAMPLE", "aws_secret_access_key": KEY}
    return boto3.client(service, endpoint_url=backend.url, region_name="us-east-1", **keys)


def has_true_signature(handler, service):
    """Whether AWS would accept a request: signed within the last minute, over these very bytes."""
    authorization, stamp = handler.headers["Authorization"], handler.headers["X-Amz-Date"]
    names = authorization.partition("SignedHeaders=")[2].partition(",")[0].split(";")
    headers = {name: handler.headers[name] for name in names}
    request = botocore.awsrequest.AWSRequest(handler.command, handler.server.url + handler.path, headers, handler.body)
    request.context["timestamp"] = stamp
    signer = botocore.auth.SigV4Auth(botocore.credentials.Credentials("", KEY), service, "us-east-1")
    signature = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
    return authorization.endswith(signature) and abs(datetime.fromisoformat(stamp).timestamp() - time.time()) < 60
