"""The morning report: one HTML file, with its charts as inline SVG."""
