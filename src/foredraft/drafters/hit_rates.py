"""Released names: release 0.1 told drafter authors to import these. New code imports `acceptance`."""

from foredraft.drafters.acceptance import AcceptanceRate, Average, RateCorrection

__all__ = ["Average", "Form", "HitRate"]

Form, HitRate = RateCorrection, AcceptanceRate
