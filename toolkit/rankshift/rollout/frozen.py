"""The pickles of jobs that release 0.1.0 has queued look for `Source` here."""

from rankshift.storage.code import Source as Source
