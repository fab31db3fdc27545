"""CSV and TSV files: from a site's export to the same sparse rows that svmlight gives."""
