"""Identifying image files that kzoo cannot decode, to distinguish them from corrupt files."""

import re
import struct
from typing import IO

_SIGNATURES = {
    "HEIC": rb".{4}ftyp(hei[cxms]|hev[cxms]|m[is]f1)(?!.{0,32}avi[fs])",
    "camera raw": rb".{4}ftypcrx |FUJIFILMCCD-RAW|IIR[OS]|IIU\0",
    "MP4 or QuickTime": rb".{4}ftyp(iso[m2-9]|mp4[12]|M4V |qt  |3gp)",
    "WebM": rb"\x1aE\xdf\xa3",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "JPEG 2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "JPEG XR": rb"II\xbc",
    "Apple CgBI PNG": rb"\x89PNG.{8}CgBI",
    "SVG": rb"(\xef\xbb\xbf)?\s*(<(\?|!--|!DOCTYPE svg).*?>\s*)?<svg",
    "Photoshop": rb"8BPS",
    "GIMP": rb"gimp xcf",
    "PDF": rb"%PDF-",
    "PostScript": rb"%!PS|\xc5\xd0\xd3\xc6",
    "OpenEXR": rb"v/1\x01",
    "Radiance HDR": rb"#\?(RADIANCE|RGBE)",
    "DICOM": rb".{128}DICM",
    "FITS": rb"SIMPLE  =",
    "NumPy": rb"\x93NUMPY",
    "ICO": rb"\0\0[\x01\x02]\0[^\0]\0",
    "ICNS": rb"icns",
    "DDS": rb"DDS ",
    "QOI": rb"qoif",
    "PCX": rb"\x0a[\0\x02-\x05]\x01[\x01\x02\x04\x08]",
    "SGI": rb"\x01\xda[\0\x01][\x01\x02]",
    "Sun raster": rb"\x59\xa6\x6a\x95",
    "TGA": rb".(\0[\x02\x03\x0a\x0b]\0{5}|\x01[\x01\x09].{5}).{8}[\x08\x10\x18\x20]",
    "PAM": rb"P7\s",
    "color PFM": rb"PF\s",
    "BMP with JPEG or PNG compression": rb"BM.{28}[\x04\x05]\0\0\0",
    "64-bit BMP": rb"BM.{24}\x01\0\x40\0",
}
_JPEG_PROCESSES = {
    **dict.fromkeys((0xC3, 0xCB), "lossless JPEG"),
    **dict.fromkeys((0xC5, 0xC6, 0xC7, 0xCD, 0xCE, 0xCF, 0xDE), "hierarchical JPEG"),
    0xF7: "JPEG-LS",
}
_JPEG_FRAME_MARKERS = {0xC0, 0xC1, 0xC2, 0xC9, 0xCA, *_JPEG_PROCESSES}


def identify_unsupported_format(file: IO[bytes]) -> str | None:
    """Returns the name of the format of `file` if that format is unsupported, else None."""
    file.seek(0)
    header = file.read(4096)
    if header.startswith(b"\xff\xd8\xff"):
        return _identify_unsupported_jpeg(file)
    matches = (name for name, regex in _SIGNATURES.items() if re.match(regex, header, re.DOTALL))
    return next(matches, None)


def _identify_unsupported_jpeg(file: IO[bytes]) -> str | None:
    """Reads the frame header, which states the coding process, precision and channel count."""
    offset = file.seek(2)
    while len(segment := file.read(10)) == 10 and segment[0] == 0xFF:
        marker, length, precision, channel_count = struct.unpack(">xBHB4xB", segment)
        if marker in _JPEG_FRAME_MARKERS:
            if precision == 12 and marker not in _JPEG_PROCESSES:
                return "12-bit JPEG"
            return "2-channel JPEG" if channel_count == 2 else _JPEG_PROCESSES.get(marker)
        offset = file.seek(offset + 2 + length)
    return None
